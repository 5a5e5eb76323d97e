"""A tokenizer of 256 short pieces that decode by plain concatenation."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models

from specparity.golden.recipe.checkpoint import write_json
from specparity.golden.recipe.layout import EOS, MASK, PAD

SPECIAL = ("<unk>", "<s>", "</s>")
WORD_STARTS = (
    "a b c d e f g h i l m n o p r s t u w y an as at be by do he if in is it no of on or so to up we "
    "all and are but can for had has not one out the was who you com con pro"
)
WORD_PARTS = (
    "al an ar as at ce ch ck co de ea ed ee el en er es et ge ha he hi ic id il im in io is it ke la le li ll lo ly "
    "ma me nd ne ng no nt ol om on oo or ot ou ow pe ra re ri ro se sh si ss st ta te th ti to ul un ur us ut ve "
    "age ain all ant ate ent ere ers ess est ice ill ine ing ion ive ore ous out ter ure ver "
    "able ight ment ould tion"
)
CHAT_TEMPLATE = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}assistant:"


def pieces() -> list[str]:
    characters = ["\n", *map(chr, range(ord(" "), ord("~") + 1))]
    return [*SPECIAL, *characters, *(f" {start}" for start in WORD_STARTS.split()), *WORD_PARTS.split()]


def save_tokenizer(folder: Path) -> None:
    # With equal scores, a unigram model splits text into the fewest pieces.
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces()], PAD, False))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": SPECIAL[PAD],
        "pad_token": SPECIAL[PAD],
        "bos_token": SPECIAL[MASK],
        "eos_token": SPECIAL[EOS],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": 4096,
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", config)
