"""Each generation parameter does under speculation what it does without: at its edges, first and later, or absent."""

from contextlib import suppress

from specparity.harness import Query, Refused, Unsupported

TOKENS = 16


def test_parameter(ask, ask_baseline, baseline, settings, workloads, parameter_tries):
    """The query without the parameter shares each batch. A value that the baseline refuses is left out."""
    request = workloads.request("free", workloads.prompts.repetitive[0], max_new_tokens=TOKENS)
    tokens = baseline(settings.as_plain(), workloads.scenario(request)).outputs["free"].tokens
    text, queries = workloads.decode(request.prompt), []
    for fields in parameter_tries(tokens):
        with suppress(Unsupported):
            ask_baseline(query := Query(text, TOKENS, fields=fields))
            queries.append(query)
    if not queries:
        raise Unsupported("the baseline takes none of this parameter's values")
    try:
        ask(settings, Query(text, TOKENS), *queries)
    except Refused as refusal:
        for query in queries:  # A value that is refused must not hide a wrong answer to another.
            with suppress(Refused):
                ask(settings, Query(text, TOKENS), query)
        raise Unsupported(f"it is refused under speculation: {str(refusal).splitlines()[0]}") from refusal
