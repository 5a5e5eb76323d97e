"""Speculation changes no answer on the routes that programs call: streams, chats, tools, choices and structures."""

from dataclasses import replace

from specparity.harness import Chat, Feature, Message, Query, Unsupported, matrix

TOKENS = 32
COLOURS = ("red", "green", "light blue", "light green")
SCHEMA = {
    "type": "object",
    "properties": {"colours": {"type": "array", "items": {"enum": COLOURS}, "minItems": 3, "maxItems": 3}},
    "required": ["colours"],
    "additionalProperties": False,
}
STRUCTURES = {
    "schema": {"schema": SCHEMA},
    "regex": {"regex": "(one|two|three)( (one|two|three)){5}"},
    "choice": {"choice": tuple(f"The colour that I like best is {colour}." for colour in COLOURS)},
}
PAINT = {"type": "function", "function": {"name": "paint", "description": "Paints a wall.", "parameters": SCHEMA}}


def texts(workloads):
    """A repetitive one and another. A prompt in a script that the vocabulary lacks has no text."""
    prompts = workloads.prompts
    decoded = map(workloads.decode, (prompts.repetitive[0], *prompts.short, *prompts.long, *prompts.repetitive))
    return [text for text in decoded if text.strip()][:2]


def chat(*turns):
    return Chat(tuple(Message("assistant" if n % 2 else "user", turn) for n, turn in enumerate(turns)))


def completions(workloads, **fields):
    return [Query(text, TOKENS, **fields) for text in texts(workloads)]


def whole_and_streamed(queries):
    return [replace(query, stream=stream) for query in queries for stream in (False, True)]


def test_chunks_join_to_the_whole_answer(ask, settings, workloads):
    ask(settings, *whole_and_streamed(completions(workloads)))


def test_a_stream_leaks_nothing_past_a_stop(ask, ask_baseline, settings, workloads):
    """The stop strings are cut from the answer by characters, so they begin and end inside tokens."""
    query = Query(texts(workloads)[0], TOKENS)
    text = ask_baseline(query).choices[0].text
    stops = dict.fromkeys(text[start : start + 5] for start in range(3, len(text) - 5, len(text) // 4 + 1))
    if not stops:
        raise Unsupported("the answer is too short to hold a stop string")
    ask(settings, *whole_and_streamed(replace(query, fields={"stop": [stop]}) for stop in stops))


def test_chat(ask, ask_baseline, settings, workloads):
    """The second turn holds the answer to the first."""
    repetitive, short = texts(workloads)
    first = Query(chat(repetitive), TOKENS)
    second = Query(chat(repetitive, ask_baseline(first).choices[0].text or short, short), TOKENS)
    ask(settings, *whole_and_streamed([first, second]))


def test_tool_calls(ask, ask_baseline, settings):
    asking = replace(chat("Paint the wall red, green and red."), tools=(PAINT,))
    named = {"type": "function", "function": {"name": "paint"}}
    forced = [Query(asking, 3 * TOKENS, fields={"tool_choice": choice}) for choice in ("required", named)]
    if not any(ask_baseline(query).choices[0].tool_calls for query in forced):
        raise Unsupported("the baseline makes no tool call; it needs a template with tools, and a parser for them")
    ask(settings, *whole_and_streamed([*forced, Query(asking, TOKENS)]))


def test_reasoning(ask, ask_baseline, settings, workloads):
    queries = [Query(chat(text), 2 * TOKENS) for text in texts(workloads)]
    if not any(ask_baseline(query).choices[0].reasoning for query in queries):
        raise Unsupported("the baseline shows no reasoning; it needs a model that reasons, and a reasoning parser")
    ask(settings, *whole_and_streamed(queries))


def test_several_choices(ask, settings, workloads):
    ask(settings, *whole_and_streamed(completions(workloads, n=3)))


def test_sampled_choices_differ(ask, needs, settings, workloads):
    needs(Feature.SAMPLING)
    ask(settings, Query(texts(workloads)[1], TOKENS, n=4, fields={"temperature": 2, "seed": 1}, random=True))


@matrix(structure=list(STRUCTURES))
def test_structured_output(ask, ask_baseline, settings, workloads, structure):
    """The free neighbours share its batches, and no mask may reach them."""
    free = [Query(chat(text), 2 * TOKENS) for text in texts(workloads)]
    bound = [replace(query, **STRUCTURES[structure]) for query in free]
    if all(ask_baseline(one).choices == ask_baseline(other).choices for one, other in zip(free, bound, strict=True)):
        raise Unsupported(f"the baseline ignores a {structure}")
    ask(settings, free[0], *whole_and_streamed(bound), free[1])
