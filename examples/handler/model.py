"""Counts the words of each request in a dynamic batch."""

from collections import Counter

from djl_python import Input, Output

top_words = None


def handle(inputs: Input):
    global top_words
    if inputs.is_empty():  # Only the warm-up call has the settings.
        top_words = int(inputs.get_properties()["top_words"])
        return None

    output = Output()
    for index, request in enumerate(inputs.get_batches()):
        counts = Counter(request.get_as_string().lower().split())
        output.add_as_json(dict(counts.most_common(top_words)), batch_index=index)
    return output
