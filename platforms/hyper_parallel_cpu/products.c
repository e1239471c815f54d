/* Batched matrix products in fp32 and bf16, which skip the lower half of a result that is symmetric.
 *
 * Each element is summed in fp32, in the order of its terms, DEPTH of them at a time. So its bits depend on neither
 * the batch, the threads, the blocks nor the width of the vectors. Only the bf16 dot instruction sums otherwise.
 *
 * A matrix is handled in squares of LANES x LANES. The factors are first packed into panels: LANES rows of the left
 * one, or LANES columns of the right one, as one vector for each step along the depth.
 */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A tile of TILE_ROWS x TILE_VECTORS sums, and the vectors that feed it, fill the registers. */
#define TILE_VECTORS 3
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define TILE_ROWS 8
#define multiply_add (floats) _mm512_fmadd_ps
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define TILE_ROWS 4
#define multiply_add (floats) _mm256_fmadd_ps
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7}
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define TILE_ROWS 4
#define multiply_add(a, b, sum) (floats) vfmaq_f32(sum, a, b)
#define LANE_NUMBERS {0, 1, 2, 3}
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#else
#error "The kernel needs AVX2, AVX-512 or NEON."
#endif

/* A thread works on a block of the result. DEPTH steps of its right panels stay in the second-level cache. */
enum { BLOCK_ROWS = 1536, BLOCK_COLUMNS = 384, DEPTH = 192, PACKED_ROWS = 64 };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#ifdef __clang__
#define shuffle(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define shuffle(a, b, lanes) __builtin_shuffle(a, b, (words){lanes})
#endif

/* Strides are in bytes. */
typedef struct {
    char *data;
    int64_t matrix_stride, row_stride, column_stride;
} Batch;

/* out = beta * addend + alpha * left @ right. Sizes are multiples of 16. The elements of a row of `out` and of
 * `addend` are adjacent, and in each factor those of a row or those of a column. */
typedef struct {
    Batch out, left, right, addend;
    int64_t count, rows, columns, depth, is_bf16, is_symmetric, threads;
    double alpha, beta;
} Product;

/* With the bf16 dot instruction, each lane of a panel holds two steps of the depth. */
#ifdef __AVX512BF16__
#define in_pairs(is_bf16) (is_bf16)
#define dot_add(a, b, sum) (floats) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#else
#define in_pairs(is_bf16) 0
#define dot_add(a, b, sum) (sum)
#endif

INLINE words load(const char *from, int is_bf16) {
    words wide;
    if (!is_bf16) {
        memcpy(&wide, from, sizeof wide);
        return wide;
    }
    halves narrow;
    memcpy(&narrow, from, sizeof narrow);
#if defined(__AVX512F__)
    return (words)_mm512_cvtepu16_epi32((__m256i)narrow) << 16;
#else
    return __builtin_convertvector(narrow, words) << 16;
#endif
}

INLINE void store(char *to, words wide, int is_bf16) {
    if (!is_bf16) {
        memcpy(to, &wide, sizeof wide);
        return;
    }
#ifdef __AVX512BF16__
    halves narrow = (halves)_mm512_cvtneps_pbh((floats)wide);
#else
    /* To the nearest, and from a tie to the even one. */
    halves narrow = __builtin_convertvector((wide + 0x7fff + (wide >> 16 & 1)) >> 16, halves);
#endif
    memcpy(to, &narrow, sizeof narrow);
}

INLINE void transpose(words square[LANES]) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        words mixed[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = shuffle(square[i], square[i + LANES / 2], LOW_HALVES);
            mixed[2 * i + 1] = shuffle(square[i], square[i + LANES / 2], HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = mixed[i];
    }
}

/* Makes panels of `steps` vectors each from `lines` rows or columns. */
INLINE void pack(words *panels, const char *from, int64_t line_stride, int64_t depth_stride, int64_t lines,
                 int64_t steps, int is_bf16) {
    const int pairs = in_pairs(is_bf16), size = is_bf16 ? 2 : 4;
    if (line_stride == size) {
        for (int64_t step = 0; step < steps; step++, from += depth_stride << pairs)
            for (int64_t line = 0; line < lines; line += LANES) {
                words first = load(from + line * size, is_bf16);
                panels[line / LANES * steps + step] =
                    pairs ? first >> 16 | load(from + line * size + depth_stride, 1) : first;
            }
        return;
    }
    for (int64_t line = 0; line < lines; line += LANES, panels += steps)
        for (int64_t step = 0; step < steps; step += LANES) {
            const char *corner = from + line * line_stride + (step * size << pairs);
            words square[LANES];
            if (pairs && steps - step < LANES) {
                /* 16 elements are only half a square of pairs. */
                UNROLLED for (int i = 0; i < LANES; i++) {
                    square[i] = (words){0};
                    memcpy(square + i, corner + i * line_stride, sizeof(halves));
                }
                transpose(square);
                UNROLLED for (int i = 0; i < LANES / 2; i++) panels[step + i] = square[i];
                break;
            }
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(corner + i * line_stride, is_bf16 && !pairs);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) panels[step + i] = square[i];
        }
}

/* Adds the product of LANES left rows and `vectors` right panels to as many squares of `sums`. The rows are a
 * panel, or else lie in their matrix, `row_stride` apart. */
INLINE void multiply_panels(floats *sums, const void *left, int is_panel, int64_t row_stride, const words *right,
                            int64_t steps, int is_first, int vectors, int pairs) {
    const int64_t apart = is_panel ? 1 : row_stride / 4;
    for (int row = 0; row < LANES; row += TILE_ROWS) {
        floats tile[TILE_ROWS][TILE_VECTORS];
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)
            UNROLLED for (int j = 0; j < vectors; j++) tile[i][j] = (floats){0};
        const uint32_t *lanes = (const uint32_t *)left + row * apart;
#pragma GCC unroll 4
        for (int64_t step = 0; step < steps; step++, lanes += is_panel ? LANES : 1) {
            floats b[TILE_VECTORS];
            UNROLLED for (int j = 0; j < vectors; j++) b[j] = (floats)right[j * steps + step];
            UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
                floats a = (floats)((words){0} + lanes[i * apart]);
                UNROLLED for (int j = 0; j < vectors; j++)
                    tile[i][j] = pairs ? dot_add(a, b[j], tile[i][j]) : multiply_add(a, b[j], tile[i][j]);
            }
        }
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)
            UNROLLED for (int j = 0; j < vectors; j++) {
                floats *sum = sums + j * LANES + row + i;
                *sum = is_first ? tile[i][j] : *sum + tile[i][j];
            }
    }
}

/* Scales a square of finished sums, and writes it to its place and, if symmetric, to its mirror's. */
INLINE void write_square(const Product *p, const floats *sums, int64_t row, int64_t column, int is_bf16) {
    const int size = is_bf16 ? 2 : 4;
    const int64_t stride = p->out.row_stride;
    const floats alpha = (floats){0} + (float)p->alpha, beta = (floats){0} + (float)p->beta;
    const int has_addend = p->beta != 0;
    const char *addend = p->addend.data + row * p->addend.row_stride + column * size;
    char *place = p->out.data + row * stride + column * size, *mirror = p->out.data + column * stride + row * size;
    words square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
        floats value = alpha * sums[i];
        if (has_addend) value = multiply_add(beta, (floats)load(addend + i * p->addend.row_stride, is_bf16), value);
        square[i] = (words)value;
    }
    UNROLLED for (int i = 0; i < LANES; i++) store(place + i * stride, square[i], is_bf16);
    if (!p->is_symmetric) return;
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (row == column) {
            words is_below = (words)((words)LANE_NUMBERS < (uint32_t)i);
            square[i] = (square[i] & is_below) | (load(mirror + i * stride, is_bf16) & ~is_below);
        }
        store(mirror + i * stride, square[i], is_bf16);
    }
}

/* Computes one block of one matrix. */
INLINE void multiply_block(const Product *p, int64_t top, int64_t bottom, int64_t first, int64_t last, words *scratch,
                           int is_bf16) {
    const int pairs = in_pairs(is_bf16);
    const int64_t all_steps = p->depth >> pairs, most = MIN(all_steps, DEPTH), width = last - first;
    words *rights = scratch, *lefts = rights + width / LANES * most;
    floats *all_sums = (floats *)(lefts + PACKED_ROWS / LANES * most);
    const Batch left = p->left, right = p->right;
    const int is_gram = left.data == right.data && left.row_stride == right.column_stride &&
                        left.column_stride == right.row_stride;
    for (int64_t done = 0; done < all_steps; done += DEPTH) {
        const int64_t steps = MIN(all_steps - done, DEPTH);
        pack(rights, right.data + (done << pairs) * right.row_stride + first * right.column_stride,
             right.column_stride, right.row_stride, width, steps, is_bf16);
        const words *panel = lefts;
        for (int64_t row = top, packed = top; row < bottom; row += LANES, panel += steps) {
            const int is_packed = is_gram && first <= row && row < last;
            /* Rows of fp32 are read where they lie. */
            const int is_panel = is_packed || is_bf16 || left.column_stride != 4;
            const char *in_place = left.data + row * left.row_stride + done * 4;
            if (is_packed) {
                panel = rights + (row - first) / LANES * steps;
                packed = row + LANES;
            } else if (is_panel && row == packed) {
                packed = MIN(bottom, row + PACKED_ROWS);
                pack(lefts, left.data + row * left.row_stride + (done << pairs) * left.column_stride,
                     left.row_stride, left.column_stride, packed - row, steps, is_bf16);
                panel = lefts;
            }
            /* With a single pass over the depth, no sum outlives its tile. */
            floats *sums = all_sums + (all_steps > DEPTH ? (row - top) * (width / LANES) : 0);
            for (int64_t column = p->is_symmetric && row > first ? row : first, vectors; column < last;
                 column += vectors * LANES, sums += vectors * LANES) {
                const words *others = rights + (column - first) / LANES * steps;
                const int64_t remaining = (last - column) / LANES;
                /* A tile of one vector has too few sums to hide an instruction's latency. */
                vectors = remaining == 4 ? 2 : MIN(remaining, TILE_VECTORS);
                UNROLLED for (int n = 1; n <= TILE_VECTORS; n++) {
                    if (vectors != n) continue;
                    if (is_panel) multiply_panels(sums, panel, 1, 0, others, steps, !done, n, pairs);
                    else multiply_panels(sums, in_place, 0, left.row_stride, others, steps, !done, n, 0);
                }
                for (int j = 0; j < vectors && done + steps == all_steps; j++)
                    write_square(p, sums + j * LANES, row, column + j * LANES, is_bf16);
            }
        }
    }
}

/* The size of the nearly equal parts, of at most `most`, into which `size` is cut. */
static int64_t part_size(int64_t size, int64_t most) {
    const int64_t parts = (size + most - 1) / most;
    return (size / 16 + parts - 1) / parts * 16;
}

/* Returns 0, or 1 if memory ran out. */
int multiply(const Product *batch) {
    const int64_t threads = batch->threads, rows = batch->rows, columns = batch->columns;
    int64_t height = part_size(rows, BLOCK_ROWS), width = part_size(columns, BLOCK_COLUMNS), down, across;
    for (;;) {
        down = (rows + height - 1) / height, across = (columns + width - 1) / width;
        /* Smaller blocks pack more often, but the threads need several each to end together. */
        if (threads == 1 || batch->count * down * across >= 4 * threads || (height <= 96 && width <= 96)) break;
        if (height >= width) height = part_size(height, height / 2);
        else width = part_size(width, width / 2);
    }
    const int64_t blocks = batch->count * down * across, panels = (width + PACKED_ROWS) * MIN(batch->depth, DEPTH);
    const int64_t sums = width * (batch->depth > DEPTH ? height : LANES);
    int has_failed = 0;
#pragma omp parallel num_threads(threads) if (threads > 1 && blocks > 1) reduction(| : has_failed)
    {
        words *scratch = aligned_alloc(64, 4 * (panels + sums));
        has_failed = !scratch;
#pragma omp for schedule(dynamic)
        for (int64_t block = 0; block < blocks; block++) {
            /* The last columns come first: they hold the most of a triangle. */
            const int64_t top = block % down * height, first = (across - 1 - block / down % across) * width;
            const int64_t last = MIN(first + width, columns), matrix = block / down / across;
            const int64_t bottom = MIN(top + height, batch->is_symmetric ? last : rows);
            Product one = *batch;
            one.out.data += matrix * one.out.matrix_stride;
            one.left.data += matrix * one.left.matrix_stride;
            one.right.data += matrix * one.right.matrix_stride;
            one.addend.data += matrix * one.addend.matrix_stride;
            if (!scratch || top >= bottom) continue;
            if (one.is_bf16) multiply_block(&one, top, bottom, first, last, scratch, 1);
            else multiply_block(&one, top, bottom, first, last, scratch, 0);
        }
        free(scratch);
    }
    return has_failed;
}
