"""Can the processes around the model keep a GPU fed? Run `python -m stoker.scripts.dev.feed`."""

NUM_STREAMS = 256
PROMPT_LENGTH = 500
OUTPUT_LENGTH = 500
VOCAB_SIZE = 32000
