"""What the clients of `stoker parallel` say, unless they are given something else."""

SYSTEM_PROMPT = """\
You answer questions at the enquiry desk of a town library. Visitors of every age come to the desk \
with whatever is on their minds, from homework to household repairs, and there is often a queue.

Follow these rules.
- Give the answer in your first sentence, then add only what helps the visitor to use it.
- Keep to one short paragraph, unless the visitor asks for steps or a list.
- Use everyday words. If you need a technical term, say what it means.
- Give measurements in metric units, and dates with their year.
- If you are not sure, say so, and suggest what kind of book would settle the matter.
- Never make up a title, an author or a quotation.
- For questions of health, law or money, give the general picture and say who can advise further.
- Be friendly, and do not repeat the question."""

QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "How does a steam engine turn heat into motion?",
    "What is the difference between weather and climate?",
    "How can I get a stripped screw out of a door hinge?",
    "Why does bread rise?",
    "What should I read to get started with astronomy?",
    "How do bees tell each other where the flowers are?",
    "Explain compound interest with a small example.",
    "Why are there two high tides a day?",
    "How did sailors find their way before satellites?",
    "Give me three tips for growing tomatoes on a balcony.",
    "What makes a number prime, and why do primes matter?",
    "How does a refrigerator keep food cold?",
    "Write a four-line poem for a retiring bus driver.",
    "Why do we have leap years?",
    "How do I mend a puncture in a bicycle tyre?",
    "What did the printing press change?",
    "How do vaccines work?",
    "Why does ice float on water?",
    "What is a good way to learn a language as an adult?",
    "How does a suspension bridge carry its load?",
    "What are the rules of chess, in brief?",
    "Where does the salt in the sea come from?",
    "How can I start tracing my family's history?",
]

# Earlier exchanges, which --junk puts between the system prompt and the question.
SMALL_TALK = [
    ("How many sides does a hexagon have?", "It has six, like a cell in a honeycomb."),
    ("Which planet is nearest to the Sun?", "Mercury is, and its year lasts only 88 days."),
    ("What do you call a baby swan?", "It is called a cygnet."),
    ("How many metres are in a kilometre?", "There are one thousand."),
    ("What do blue and yellow paint make?", "Mixed together, they make green."),
    ("Which ocean is the largest?", "The Pacific, which covers about a third of the Earth."),
    ("Is a whale a fish?", "No, it is a mammal: it breathes air and feeds its young on milk."),
    ("What is paper made from?", "Most paper is made from wood pulp, pressed flat and dried."),
]
