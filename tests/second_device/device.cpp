// The part of the device type that Python cannot give: memory, the current index, and running operators.
// An operator runs as the CPU's, on aliases of its tensors. runtime.py has the copies, streams and events.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kSecond = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDevices = 8;
thread_local DeviceIndex current_index = 0;

// ---- Memory

// Every float in new memory is NaN, so that a read before the first write shows.
void* poisoned(size_t bytes) {
  size_t rounded = (bytes / 512 + 1) * 512;
  return std::memset(std::aligned_alloc(512, rounded), 0xff, rounded);
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes ? poisoned(bytes) : nullptr;
    return {data, data, &std::free, Device(kSecond, current_index)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} device_allocator;

struct PinnedAllocator : DeviceAllocator {
  static inline std::mutex lock;
  static inline std::set<const void*> blocks;

  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard held(lock);
    void* data = poisoned(bytes);
    blocks.insert(data);
    return {data, data, &release, Device(c10::kCPU)};
  }
  static void release(void* data) {
    std::lock_guard held(lock);
    blocks.erase(data);
    std::free(data);
  }
} pinned_allocator;

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  auto resized = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(resized.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard held(PinnedAllocator::lock);
    return PinnedAllocator::blocks.contains(data);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// ---- The current device. To autograd there is one stream, on which all is done at once.

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSecond; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kSecond, current_index}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

// ---- Making tensors

template <typename T>
using Maybe = std::optional<T>;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<Device> device,
             Maybe<bool>, Maybe<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> dtype,
                     Maybe<at::Layout>, Maybe<Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kKeys, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef size, Maybe<at::MemoryFormat> = {}) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = at::detail::computeStorageNbytes(size, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef size,
                    at::IntArrayRef stride) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return tensor;
}

// The same bytes, labelled as another device's.
Tensor alias_on(Device device, const Tensor& tensor) {
  const auto& storage = tensor.storage();
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= storage.nbytes(), "A tensor is used after its storage was freed.");
  auto let_go = [](void* kept) { delete static_cast<c10::Storage*>(kept); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), let_go, device);
  auto* allocator = device.is_cpu() ? c10::GetCPUAllocator() : &device_allocator;
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, storage.nbytes(), std::move(data), allocator, /*resizable=*/true),
      device.is_cpu() ? c10::DispatchKeySet(c10::DispatchKey::CPU) : kKeys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

Tensor on_host(const Tensor& tensor) { return alias_on(Device(c10::kCPU), tensor); }

// ---- Running operators

// Their results, or the sizes of those, have to come back from the device.
const std::set<std::string> kReadBack = {"aten::_local_scalar_dense", "aten::equal",   "aten::masked_select",
                                         "aten::nonzero",             "aten::_unique2", "aten::bincount"};
const std::set<std::string> kIndexing = {"aten::index", "aten::_index_put_impl_"};

void host_waits(std::string cause) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow("second_device::host_waits", "");
  torch::jit::Stack arguments{std::move(cause)};
  op.callBoxed(&arguments);
}

template <typename Function>
void map_tensors(c10::IValue& value, Function function) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = function(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t at = 0; at < list.size(); at++) {
      c10::IValue item = list.get(at);
      map_tensors(item, function);
      list.set(at, item);
    }
    value = list;
  }
}

// One call's tensors, each with the alias that the CPU's kernel gets.
struct Call {
  std::string name;
  std::vector<std::pair<Tensor, Tensor>> aliases;
  Maybe<Device> device;
  bool has_host_tensor = false, has_mask = false;

  Tensor to_host(const Tensor& tensor) {
    has_mask |= tensor.scalar_type() == at::kBool && !aliases.empty();
    if (tensor.device().type() != kSecond) {
      // A 0-dim tensor on the host counts as a number.
      has_host_tensor |= tensor.dim() > 0;
      return tensor;
    }
    TORCH_CHECK(!device || device == tensor.device(), name, " has tensors on ", *device, " and ", tensor.device());
    device = tensor.device();
    for (auto& [original, alias] : aliases)
      if (original.is_same(tensor)) return alias;
    return aliases.emplace_back(tensor, on_host(tensor)).second;
  }

  Tensor to_device(const Tensor& result) const {
    for (auto& [original, alias] : aliases)
      if (alias.is_same(result)) return original;
    return alias_on(*device, result);
  }

  // A kernel may have resized an `out=` argument, and so moved it.
  void follow_resizes() const {
    for (auto& [original, alias] : aliases) {
      if (original.sizes() == alias.sizes()) continue;
      resize(original, alias.sizes());
      if (original.data_ptr() != alias.data_ptr()) on_host(original).copy_(alias);
    }
  }
};

void run_as_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Call call{op.schema().name()};
  size_t first = stack->size() - op.schema().arguments().size();
  for (size_t at = first; at < stack->size(); at++) {
    auto& argument = (*stack)[at];
    map_tensors(argument, [&](const Tensor& tensor) { return call.to_host(tensor); });
    if (argument.isDevice() && argument.toDevice().type() == kSecond) {
      call.device = argument.toDevice().has_index() ? argument.toDevice() : Device(kSecond, current_index);
      argument = Device(c10::kCPU);
    }
  }
  bool indexes = kIndexing.contains(call.name);
  TORCH_CHECK(indexes || !call.has_host_tensor, call.name, " has tensors on the device and on the host");
  if (kReadBack.contains(call.name) || (indexes && (call.has_host_tensor || call.has_mask))) host_waits(call.name);

  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.follow_resizes();
  for (size_t at = first; at < stack->size(); at++)
    map_tensors((*stack)[at], [&](const Tensor& result) { return call.to_device(result); });
}

auto as_cpu() { return torch::CppFunction::makeFromBoxedFunction<&run_as_cpu>(); }

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(second_device, library) {
  c10::SetAllocator(kSecond, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("on_host", on_host);
  library.def("current_index", [] { return int64_t{current_index}; });
  library.def("set_index", [](int64_t index) { current_index = index; });
  library.def("host_waits(str cause) -> ()");
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(as_cpu()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
}

// gloo then serves the device's tensors.
TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  for (auto name : {"allreduce_", "allreduce_coalesced_", "broadcast_", "alltoall_base_", "scatter_", "gather_",
                    "allgather_", "_allgather_base_", "reduce_scatter_", "_reduce_scatter_base_",
                    "reduce_scatter_tensor_coalesced_", "send", "recv_", "barrier"})
    library.impl(name, as_cpu());
}
