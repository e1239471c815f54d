"""What is learnt from a chat. The templates are our own, and each behaves as those of one family do."""

import json
import random

import pytest
from tokenizers import processors

from hyper_parallel.train.data import chats
from hyper_parallel.train.data.tokenizer import HfTokenizer
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.run.summary import preview
from hyper_parallel.train.versions import Rules
from tests.train.reference import rows_at
from tests.train.test_data import tokens_of
from tests.train.tiny_hf import CHAT_TEMPLATE, tiny_tokenizer

SPECIAL = ("<|start|>", "<|end|>", "<|done|>", "<|call|>", "<|user|>", "<|bot|>", "<|tool|>")
CALLS = (
    "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)
TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"


def template(turn, prompt, head=TOOLS):
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    return head + turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


# Thoughts stay in the last answer alone, which always has a block for them.
LIKE_QWEN3 = template(
    "<|start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + CALLS + "<|end|>\n",
    "<|start|>assistant\n",
)
# Channels, and another closing token for a thought, a call, an earlier answer and the last.
LIKE_GPT_OSS = template(
    "{% if m.role != 'assistant' %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking and loop.last %}<|start|>assistant/analysis:{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant{% if m.tool_calls %}/call:" + CALLS + "<|call|>{% else %}/final:{{ m.content }}"
    "{{ '<|done|>' if loop.last else '<|end|>' }}{% endif %}{% endif %}",
    "<|start|>assistant",
)
# Nothing closes a turn but the next one's header.
LIKE_GLM = template(
    "{{ {'user': '<|user|>', 'assistant': '<|bot|>', 'tool': '<|tool|>'}[m.role] }}\n{{ m.content }}" + CALLS,
    "<|bot|>",
)
# The prompt opens a thought, and answers lose theirs.
LIKE_R1 = template(
    "{% if m.role == 'user' %}<|user|>{{ m.content }}{% else %}<|bot|>{{ m.content.split('</think>')[-1] }}"
    "<|endoftext|>{% endif %}",
    "<|bot|><think>\n",
    "",
)
LIKE_LLAMA3 = template(
    "<|start|>{{ m.role }}\n\n{{ m.content | trim }}" + CALLS + "<|end|>",
    "<|start|>assistant\n\n",
    "Today: {{ strftime_now('%d %b %Y') }}\n" + TOOLS,
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


TWO_TURNS = [
    said("user", "1+1?"),
    said("assistant", "2"),
    said("user", "And 11+11?"),
    said("assistant", "22"),
]
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
WITH_A_CALL = [
    said("user", "Add"),
    said("assistant", None, tool_calls=[CALL]),
    said("tool", "2"),
    said("assistant", "2!"),
]


def thinking(key):
    return [*TWO_TURNS[:3], said("assistant", "22", **{key: "Carry one."})]


@pytest.fixture
def learnt(read):
    def learnt(row, chat_template=CHAT_TEMPLATE, stops=()):
        """The stretches that count in the loss, and the corpus."""
        inner = tiny_tokenizer(chat_template, SPECIAL)
        tokenizer = HfTokenizer(inner, inner.convert_tokens_to_ids(list(stops)))
        corpus = read({"a.jsonl": json.dumps(row)}, tokenizer=tokenizer, seq_len=400)
        return [part.partition("⟧")[0] for part in preview(corpus, tokenizer).split("⟦")[2:]], corpus

    return learnt


@pytest.mark.parametrize(
    ("chat_template", "stops", "messages", "expected"),
    [
        (LIKE_QWEN3, (), thinking("reasoning_content"), ["2<|end|>", "<think>Carry one.</think>22<|end|>"]),
        (LIKE_QWEN3, (), WITH_A_CALL, ['[add {"a": 1}]<|end|>', "<think></think>2!<|end|>"]),
        (
            LIKE_GPT_OSS,
            ["<|call|>"],
            thinking("thinking"),
            ["/final:2<|end|>", "/analysis:Carry one.<|end|><|start|>assistant/final:22<|done|>"],
        ),
        (LIKE_GPT_OSS, ["<|call|>"], WITH_A_CALL, ['/call:[add {"a": 1}]<|call|>', "/final:2!<|done|>"]),
        (LIKE_GLM, ["<|tool|>"], TWO_TURNS, ["\n2<|user|>", "\n22<|user|>"]),
        (LIKE_GLM, ["<|tool|>"], WITH_A_CALL, ['\n[add {"a": 1}]<|tool|>', "\n2!<|user|>"]),
        (LIKE_R1, (), TWO_TURNS, ["2<|endoftext|>", "22<|endoftext|>"]),
        (LIKE_LLAMA3, (), [said("user", " a "), said("assistant", " a<|end|>b ")], ["a<|end|>b<|end|>"]),
        (CHAT_TEMPLATE, (), [said("assistant", "Hello"), *TWO_TURNS[:2]], ["Hello<|end|>", "2<|end|>"]),
        (CHAT_TEMPLATE, (), [TWO_TURNS[0], said("assistant", "3", weight=0), *TWO_TURNS[2:]], ["22<|end|>"]),
        (CHAT_TEMPLATE, (), [TWO_TURNS[0], said("assistant", "")], ["<|end|>"]),
    ],
    ids=lambda value: "",
)
def test_the_loss_covers_what_the_model_must_write(learnt, chat_template, stops, messages, expected):
    found, corpus = learnt({"messages": messages}, chat_template, stops)
    assert found == expected and not corpus.notes


@pytest.mark.parametrize(
    ("chat_template", "answer"),
    [
        (LIKE_R1, said("assistant", "<think>Carry one.</think>22")),
        (CHAT_TEMPLATE, said("assistant", "22", reasoning_content="Carry one.")),
    ],
    ids=["cut", "not rendered"],
)
def test_thoughts_that_the_template_drops_are_counted_aloud(learnt, chat_template, answer):
    (note,) = learnt({"messages": [TWO_TURNS[0], answer]}, chat_template)[1].notes
    assert "from 1 chat(s), such as 'Carry one.'" in note and "a.jsonl:1" in note


@pytest.mark.parametrize("role", ["system", "tool"])
def test_a_message_that_the_template_drops_is_counted_aloud_but_one_that_it_rewrites_is_not(learnt, role):
    row = {"messages": [said(role, "It is 42."), *TWO_TURNS]}
    turn = "<|start|>{{ m.role }}:{{ m.content | replace('is', 'was') }}<|end|>"
    dropping = "{% if m.role in ('user', 'assistant') %}" + turn + "{% endif %}"
    assert "such as 'It is 42.'" in learnt(row, template(dropping, "<|start|>assistant:"))[1].notes[0]
    assert not learnt(row, template(turn, "<|start|>assistant:"))[1].notes


@pytest.mark.parametrize(
    ("closing", "stops", "expected"),
    [
        ("[end]\n", (), ["FAQ[end]", "22[end]\n<|endoftext|>"]),
        ("\n", (), ["FAQ", "22\n<|endoftext|>"]),
        ("~\n", ["~"], ["FAQ~", "22~"]),
    ],
)
def test_a_closing_that_is_no_special_token_is_learnt_in_every_answer(learnt, closing, stops, expected):
    messages = [TWO_TURNS[0], said("assistant", "FAQ"), *TWO_TURNS[2:]]
    plain = template("{{ m.role }}:\n{{ m.content }}" + closing, "assistant:\n")
    assert learnt({"messages": messages}, plain, stops)[0] == expected


# These render an excerpt of a chat otherwise than the whole, or refuse it.
NUMBERED = template("<|start|>{{ loop.index }} {{ m.role }}:{{ m.content }}" + CALLS + "<|end|>", "<|start|>")
NO_GAPS = template(
    "{% if m.at and m.at != loop.index0 %}{{ raise_exception('A gap') }}{% endif %}<|start|>{{ m.content }}"
    + CALLS
    + "<|end|>",
    "<|start|>",
)


def long_chat(answers):
    draw, messages = random.Random(answers), [TWO_TURNS[0]]
    for number in range(answers):
        text = draw.choice(["ok", "ok", " padded \n", f"<think>Hm.</think>{number}"])
        answer = said("assistant", text, thinking="So.", reasoning_content="So.", weight=draw.random() < 0.9)
        messages += WITH_A_CALL[1:3] if draw.random() < 0.3 else [answer, said("user", text)]
    messages += TWO_TURNS[2:]
    return chats.read_chat([message | {"at": at} for at, message in enumerate(messages)], {}, "here")


@pytest.mark.parametrize(
    "chat_template", [LIKE_QWEN3, LIKE_GPT_OSS, LIKE_GLM, LIKE_LLAMA3, NUMBERED, NO_GAPS], ids=lambda _: ""
)
def test_a_long_chat_has_the_mask_that_rendering_it_whole_for_each_answer_gives(monkeypatch, chat_template):
    tokenizer, chat = HfTokenizer(tiny_tokenizer(chat_template, SPECIAL)), long_chat(26)
    found = tokenizer.encode_chat(chat, Rules())
    monkeypatch.setattr(chats, "_FEW_ANSWERS", 1000)
    whole = tokenizer.encode_chat(chat, Rules())
    assert found.learnt.tolist() == whole.learnt.tolist() and found.dropped == whole.dropped


def test_the_messages_rendered_grow_in_step_with_a_chat(monkeypatch):
    tokenizer, render = HfTokenizer(tiny_tokenizer(LIKE_QWEN3, SPECIAL)), chats.ChatTemplate.render
    rendered = []

    def counting(self, messages, *args, **options):
        rendered[-1] += len(messages)
        return render(self, messages, *args, **options)

    monkeypatch.setattr(chats.ChatTemplate, "render", counting)
    for answers in (40, 160):
        rendered.append(0)
        tokenizer.encode_chat(long_chat(answers), Rules())
    assert rendered[1] < 5 * rendered[0]


def test_tools_are_rendered_and_the_date_is_not_todays(learnt):
    row = {"messages": WITH_A_CALL, "tools": json.dumps([{"type": "function", "function": {"name": "add"}}])}
    text = tiny_tokenizer(LIKE_LLAMA3, SPECIAL).decode(tokens_of(learnt(row, LIKE_LLAMA3)[1]))
    assert text.startswith('Today: 01 Jan 2025\nTools: [{"type": "function"')


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, ["b<|end|>"]),
        ({"instruction": "a", "input": "b", "output": "c", "text": "a b c"}, ["c<|end|>"]),
        ({"instruction": "a", "output": "c", "history": [["d", "e"]]}, ["e<|end|>", "c<|end|>"]),
        ({"prompt": "What is it? ", "completion": "the end"}, [" the end<|endoftext|>"]),
        ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, ["22<|end|>"]),
    ],
)
def test_each_form_of_row_is_recognised(learnt, row, expected):
    assert learnt(row)[0] == expected


def test_alpaca_and_sharegpt_rows_are_the_chats_that_they_stand_for(learnt):
    chat = [said("system", "s"), said("user", "a\n\nb"), said("assistant", "c")]
    speakers = [
        {"from": who, "value": m["content"]} for who, m in zip(("system", "human", "gpt"), chat, strict=True)
    ]
    rows = [
        {"messages": chat},
        {"system": "s", "instruction": "a", "input": "b", "output": "c"},
        {"conversations": speakers},
    ]
    first, *others = (tokens_of(learnt(row)[1]) for row in rows)
    assert others == [first, first]


@pytest.mark.parametrize(
    "masks",
    [
        {"labels": [-100, -100, 99, 100, -100]},
        {"completion_mask": [0, 0, 1, 1, 0], "loss_mask": [1] * 5, "seq_lengths": [5], "label": False},
        {
            "completion_mask": [0, 0, 1, 1, 1],
            "attention_mask": [1, 1, 1, 1, 0],
            "position_ids": [0, 1, 2, 3, 0],
        },
        {"assistant_masks": [0, 0, 1, 1, 1], "attention_mask": [1, 1, 1, 1, 0]},
    ],
)
def test_masks_of_token_ids_are_obeyed(read, masks):
    (row,) = rows_at(read({"a.jsonl": json.dumps({"input_ids": [97, 98, 99, 100, 0]} | masks)}), 0, 1)
    tokens, learnt = row.store.read(*row.spans[0][:2])
    assert bytes(tokens[learnt].tolist()) == b"cd"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": TWO_TURNS, "tools": [{"name": "add"}]}, "does not render `tools`"),
        ({"messages": WITH_A_CALL}, "does not render `tool_calls`"),
        ({"messages": [TWO_TURNS[0], said("assistant", "", function_call=CALL["function"])]}, "`tool_calls`"),
        ({"messages": [TWO_TURNS[0], said("assistant", "2", weight=0.5)]}, "Only 0 and 1"),
        ({"messages": TWO_TURNS, "weight": 2}, "`weight` would change"),
        ({"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}, "`loss_mask` is not obeyed"),
        ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, "`position_ids` shows several"),
        ({"input_ids": [5, 6, 7, 8], "attention_mask": [1, 1, 2, 2]}, "`attention_mask` shows several"),
        ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, "`seq_lengths` shows several"),
        ({"messages": [TWO_TURNS[0], said("assistant", "2", train=False)]}, "`train` of a message"),
        ({"messages": [TWO_TURNS[0], said("assistant", "2", Weight=0)]}, "`Weight` of a message"),
        ({"messages": [TWO_TURNS[0], said("assistant", "2", masked=True)]}, "`masked` of a message"),
        ({"prompt": "a", "completion": "b", "label": False}, "one to avoid"),
        ({"prompt": "a", "completion": "b", "system": "Be brief."}, "`system` is not obeyed"),
        ({"text": "abc", "completion_mask": [0, 1, 1]}, "`completion_mask` would change"),
        ({"instruction": "a", "output": "b", "reasoning_content": "c"}, "`reasoning_content` would change"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "has 1 entries"),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_refused(learnt, row, words):
    with pytest.raises(TrainError, match=f"a.jsonl:1.*{words}"):
        learnt(row)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_text_that_has_its_special_tokens_gets_each_once(read, name):
    inner = tiny_tokenizer.__wrapped__()
    inner.bos_token = "<|start|>"
    inner.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|start|> $A", None, [("<|start|>", 1)]
    )
    for text in ("<|start|>Hi<|endoftext|>", "<|start|>Hi", "Hi<|endoftext|>"):
        corpus = read(
            {name: text if name == "a.txt" else json.dumps({"text": text})}, tokenizer=HfTokenizer(inner)
        )
        assert inner.decode(tokens_of(corpus)).replace("\n", "") == "<|start|>Hi<|endoftext|>"
