from stoker.frontend.api.common.turns import Turns


def test_blocks_of_reasoning_are_joined_within_their_own_turn():
    turns = Turns()
    for pieces in (["a", "", "b"], ["c"]):
        turns.add_text("user", "?")
        for piece in pieces:
            turns.add_reasoning(piece)
            turns.add_text("assistant", piece.upper())
    replies = [(each["reasoning_content"], each["content"]) for each in turns.messages()[1::2]]
    assert replies == [("ab", "AB"), ("c", "C")]
