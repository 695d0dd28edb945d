from array import array

from llmserve.engine.speculation import Guesser


def test_the_latest_occurrence_is_continued_and_a_longer_match_earns_a_longer_draft():
    text = [*range(10, 30), 0, 12, 13, 14, 77, 78, 79, 0]
    assert Guesser().draft(array("i", [*text, 12, 13, 14]), 5) == [77, 78]
    assert Guesser().draft(array("i", [*text, *range(15, 21)]), 5) == [21, 22, 23, 24, 25]
    assert Guesser().draft(array("i", [*text, 13, 14]), 5) == []


def test_a_match_that_straddles_tokens_is_none():
    assert Guesser().draft(array("i", [256, 256, 256, 0, 9, 1, 1, 1]), 5) == []


def test_misses_silence_it_and_a_hit_restores_it():
    guesser, text = Guesser(), array("i", [1, 2, 3, 4, 5, 1, 2, 3])
    guesser.learn(drafted=2, accepted=0)
    assert guesser.draft(text, 5) == []
    guesser.learn(drafted=2, accepted=2)
    assert guesser.draft(text, 5) == [4, 5]
