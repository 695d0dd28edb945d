from hypothesis import given, settings
from hypothesis import strategies as st

from llmserve.text.stop_strings import StopStrings

quick = settings(derandomize=True, deadline=None, max_examples=400, database=None)
stop_lists = st.lists(st.text("abc", min_size=1, max_size=4), max_size=3)
piece_lists = st.lists(st.text("abc ", max_size=4), max_size=8)


def cut_at_stop(text, stops):
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ended))], True
    return text, False


@quick
@given(stop_lists, piece_lists)
def test_result_does_not_depend_on_the_pieces(stops, pieces):
    scanner = StopStrings(stops)
    streamed = "".join(scanner.add(piece) for piece in pieces if not scanner.stopped)
    assert (streamed + scanner.flush(), scanner.stopped) == cut_at_stop("".join(pieces), stops)


@quick
@given(stop_lists, piece_lists)
def test_only_a_possible_start_is_held_back(stops, pieces):
    scanner = StopStrings(stops)
    seen = sent = ""
    for piece in pieces:
        seen += piece
        sent += scanner.add(piece)
        if scanner.stopped:
            break
        starts = [stop[:size] for stop in stops for size in range(len(stop))]
        assert seen == sent + max(filter(seen.endswith, starts), key=len, default="")
