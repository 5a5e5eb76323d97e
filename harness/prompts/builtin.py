"""The built-in prompts. A run that can afford only a few takes them from the front of each group."""

SHORT = (
    "The old lighthouse keeper climbed the stairs for the last time, and",
    'def merge_sorted(left, right):\n    """Merge two sorted lists."""\n    result = []\n',
    "Der Zug nach Hamburg hatte Verspätung, deshalb",
    "Bread rises because yeast",
    "今天早上下雨了，所以我们",  # noqa: RUF001
    "SELECT name, COUNT(*) AS orders FROM customers JOIN",
    "Вчера мы ходили в музей, и",
    "Question: A crate holds 12 bottles. How many bottles are in 7 crates?\nAnswer:",
    "駅の近くに小さな",
    '{"city": "Lisbon", "country": "Portugal", "population":',
    "في الصباح ذهبنا إلى",
    "आज मौसम बहुत",
)

_MANUAL = (
    "The greenhouse has three beds. The north bed holds lettuce and is watered every morning. The middle bed holds "
    "tomatoes and is watered every second day. The south bed holds peppers and is watered on Mondays and Fridays.\n"
)

LONG = (
    _MANUAL + "Question: How often is the middle bed watered, and what grows there?\nAnswer:",
    "class Queue:\n    def __init__(self):\n        self.items = []\n\n    def push(self, item):\n"
    "        self.items.append(item)\n\n    def is_empty(self):\n        return len(self.items) == 0\n\n    def",
    _MANUAL + "A new gardener asked what to do on Friday morning. The head gardener explained that",
    "The ferry left the harbour an hour late. Most passengers went below to get out of the wind, but Marta stayed on "
    "deck with her notebook, because she had promised her editor a story about the island and so far she had",
    "La biblioteca del pueblo abre a las nueve. Τα παιδιά διαβάζουν βιβλία. 도서관은 조용합니다. "  # noqa: RUF001
    "In English, these three sentences say that",
    _MANUAL + "The same schedule as a table:\n| Bed | Crop | Watering |\n| --- | --- | --- |\n|",
    "#include <stdio.h>\n\n/* Print how many lines, words and bytes standard input holds. */\nint main(void) {\n"
    "    long lines = 0, words = 0, bytes = 0;\n    int c;\n    while (",
    "A river carries sand and gravel down from the mountains. Where the land flattens, the water slows and drops its "
    "load, the heaviest stones first and the finest silt last. Over thousands of years this process",
)

REPETITIVE = (
    "one two three four five six seven eight one two three four five six seven eight one two",
    "red apple, green pear, blue plum, white peach.\nred apple, green pear, blue plum, white peach.\nred apple,",
    "x1 = load(a)\ny1 = store(b)\nx1 = load(a)\ny1 = store(b)\nx1 = load(a)\n",
    "Monday Tuesday Wednesday Thursday Friday Saturday Sunday Monday Tuesday Wednesday Thursday Friday Saturday "
    "Sunday Monday",
    "春 夏 秋 冬 春 夏 秋 冬 春 夏 秋 冬 春",
    "Row the boat to the shore and tie it to the post. Row the boat to the shore and tie it to the post. Row the",
)

RARE_CHARACTERS = "🦩🫎🦩🫎🦩🫎"
"""Most vocabularies spell each of these in several tokens."""
ENDING = 'if __name__ == "__main__":\n    main()\n'
"""Text after which a document usually ends."""
WHITE_SPACE = "a\n\n\n \t \n\n\n \t \n\n\n"

BUILTIN = (*SHORT, *LONG, *REPETITIVE)
