"""Makes up text of a wanted length in tokens, with no tokenizer."""

import random
from dataclasses import dataclass

from ...client.client import Client
from ...client.errors import CommandError
from ...client.exchange import Exchange, RequestSpec, message

# After a space, each is a single token in the common vocabularies.
_WORDS = """
    able air animal answer area arm art baby back ball bank bed big bird black blue board boat body
    book box boy bread bring build call car card care carry case cat chair change child city class
    clean clear close cold color come cook corn country cover cut dark day deep dog door draw dream
    drink drive dry early earth east eat edge egg end eye face fact fall farm fast field find fire
    fish floor fly food foot forest free fresh friend front fruit full game garden girl give glass
    gold good grass great green ground group grow hair half hand hard head hear heart heat heavy
    help high hill hold home hope horse hot hour house ice idea iron island job keep key kind king
    lake land large late learn leave left letter life light line list little live long look love low
    machine make map market meet milk mind money month moon morning move music name near new night
    north note number ocean oil old open page paper park part party path people picture place plan
    plant play point power quick quiet rain read red rest rich right ring river road rock room round
    run safe salt sand school sea seed ship short side sign sky sleep slow small snow soft song
    sound south space spring stand star step stone story street strong summer sun table talk team
    time town train tree turn voice walk wall warm watch water week west white wind window wood
"""
WORDS = _WORDS.split()
PROBE_WORDS = (8, 136)


def words(count: int, rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=count))


@dataclass(frozen=True)
class Filler:
    """Writes random words. A prompt has the template's tokens, and so many for each word."""

    tokens_per_word: float = 1.0
    template_tokens: float = 0.0

    def text(self, tokens: float, rng: random.Random) -> str:
        return words(max(1, round(tokens / self.tokens_per_word)), rng)

    def first_text(self, tokens: int, rng: random.Random) -> str:
        """A conversation's first question, whose length includes what the template adds."""
        return self.text(tokens - self.template_tokens, rng)


async def calibrate(client: Client, with_system: bool, rng: random.Random) -> Filler:
    """Learns the server's tokens for a word from the usage of two short requests."""
    # Templates often add a system prompt where there is none, so the probes follow the workload.
    system_words = PROBE_WORDS[0] if with_system else 0
    system = [message("system", words(system_words, rng))] if with_system else []
    drawn = rng.choices(WORDS, k=max(PROBE_WORDS))  # so the probes differ only by added words
    probes: list[Exchange] = []
    for count in PROBE_WORDS:
        question = message("user", " ".join(drawn[:count]))
        probe, _ = await client.send(RequestSpec([*system, question], 1))
        if probe.cause:
            raise CommandError(f"a trial request failed: {probe.cause}: {probe.detail}")
        probes.append(probe)
    short, long = probes
    slope = (long.prompt_tokens - short.prompt_tokens) / (PROBE_WORDS[1] - PROBE_WORDS[0])
    if slope <= 0:
        return Filler()
    return Filler(slope, short.prompt_tokens - slope * (PROBE_WORDS[0] + system_words))
