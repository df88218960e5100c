from loadgen.bench.paired.speculation import _share
from loadgen.bench.paired.speculation_workloads import is_loop
from tests.end_to_end.cases import STORY


def test_an_answer_that_repeats_itself_is_a_loop_even_if_it_counts_up():
    assert not is_loop(STORY) and not is_loop("Yes.") and not is_loop("")
    assert is_loop(STORY + STORY[: len(STORY) // 2]) and is_loop("ha" * 40)
    assert is_loop("".join(f"{n}. The baton is passed.\n" for n in range(8)))


def test_pairs_share_the_requests_out_and_fill_their_streams():
    assert [_share(list(range(7)), 1, pair, 3) for pair in range(3)] == [[0, 3, 6], [1, 4], [2, 5]]
    assert _share(list(range(4)), 6, 1, 2) == [1, 3, 0, 2, 1, 3]
