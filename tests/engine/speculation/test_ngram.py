import random

from stoker.engine.speculation.ngram import MAX_MATCH, NgramProposer


def proposed(proposer, least_chance=0.0):
    return [each.token for each in proposer.propose(least_chance)]


def slowly(tokens):
    """The token after the latest of the longest matches."""
    for length in range(min(MAX_MATCH, len(tokens) - 1), 0, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return [tokens[end]]
    return []


def test_it_finds_what_a_plain_search_does():
    for seed in range(12):
        rng, tokens = random.Random(seed), []
        proposer = NgramProposer(tokens)
        for _ in range(40):  # these ids' bytes also match where they straddle tokens
            start = rng.randint(0, len(tokens))
            tokens += rng.choice([[], tokens[start : start + 40]]) or [rng.choice([0, 1, 256, 257])]
            assert proposed(proposer)[:1] == slowly(tokens)


def test_a_match_that_runs_into_the_end_repeats():
    assert proposed(NgramProposer([9, 1, 2, 3, 1, 2]))[:7] == [3, 1, 2, 3, 1, 2, 3]


def test_wrong_drafts_silence_it_and_right_ones_bring_it_back():
    tokens = [1, 2, 100, 1, 2]
    proposer = NgramProposer(tokens)
    assert proposed(proposer, 0.2) == [100]
    for fresh in range(101, 110):
        tokens += [fresh, 1, 2]
        draft = proposed(proposer, 0.2)
    assert not draft
    for pair in range(200, 240, 2):
        tokens += [pair, pair + 1, 7, 1000 + pair, pair, pair + 1]
        draft = proposed(proposer, 0.2)
        tokens.append(7)
    assert draft[0] == 7
