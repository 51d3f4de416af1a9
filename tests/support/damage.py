"""Hypothesis strategies that damage valid files. AMPIFY_FUZZ_EXAMPLES sets the effort."""

import json
import os

from hypothesis import settings
from hypothesis import strategies as st

from ampify.core.formats.desc.messages import ProgramDesc

fuzzing = settings(max_examples=int(os.environ.get("AMPIFY_FUZZ_EXAMPLES", "60")))

NUMBERS = [0, 1, -1, 2, 4, 5, 7, 8, 13, 22, 2**31 - 1, -(2**31)]
WORDS = ["", "x", "X", "Out", "@EMPTY@", "feed", "../up", "\x1b[0m", "float16", "模型"]
JSON_VALUES = [None, True, [], {}, [[]], 1e308, 0.5, 2**70, "\ud800", *NUMBERS, *WORDS]


@st.composite
def damaged_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.randoms(use_true_random=True)).randrange(len(data) + 1)
        data[start : start + draw(st.sampled_from([1, 1, 1, 0, 8, 2**30]))] = draw(
            st.binary(max_size=2)
        )
    return bytes(data)


def _slots(node):
    """Each container in a JSON document, with each of its keys."""
    keys = (
        node.keys()
        if isinstance(node, dict)
        else range(len(node))
        if isinstance(node, list)
        else ()
    )
    for key in keys:
        yield node, key
        yield from _slots(node[key])


@st.composite
def damaged_json(draw, data):
    """Removes a part, or replaces it with junk or with another part of the same document."""
    document, random = json.loads(data), draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        slots = list(_slots(document))
        if not slots:
            break
        (node, key), action = random.choice(slots), random.randrange(4)
        if action == 0:
            del node[key]
        elif action == 1:
            node[key] = random.choice(JSON_VALUES)
        else:
            other, other_key = random.choice([slot for slot in slots if slot[1] == key])
            node[key] = json.loads(json.dumps(other[other_key]))
    return json.dumps(document).encode()


def _fields(message):
    """Each field that is set in a protobuf message, at any depth."""
    for field, value in message.ListFields():
        yield message, field, value
        if field.message_type:
            for inner in value if hasattr(value, "append") else [value]:
                yield from _fields(inner)


@st.composite
def damaged_desc(draw, data):
    """As `damaged_json`, so that the result still parses."""
    message, random = ProgramDesc.FromString(data), draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        fields = list(_fields(message))
        if not fields:
            break
        owner, field, value = random.choice(fields)
        others = [other for _, same, other in fields if same is field]
        if hasattr(value, "append"):
            del value[random.randrange(len(value))]
            if random.randrange(2):
                value.extend(list(random.choice(others))[:2])
        elif field.message_type or isinstance(value, bytes) or not random.randrange(4):
            owner.ClearField(field.name)
        else:
            junk = WORDS if isinstance(value, str) else [type(value)(n) for n in NUMBERS]
            setattr(owner, field.name, random.choice(random.choice([junk, others])))
    return message.SerializeToString()


def damaged_program(data):
    structured = damaged_json if data.startswith(b"{") else damaged_desc
    return st.one_of(structured(data), structured(data), damaged_bytes(data))
