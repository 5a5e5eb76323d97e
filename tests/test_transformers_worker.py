"""A request to transformers must not depend on those before it: its reproduction starts from fresh models."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from specparity.harness.adapters.transformers.worker import Worker
from specparity.harness.checkpoints import MODELS


def test_sampling_does_not_spoil_a_drafter_of_another_vocabulary(tmp_path):
    target = str(MODELS / "dense")
    tokenizer, drafter = AutoTokenizer.from_pretrained(target), AutoModelForCausalLM.from_pretrained(target)
    tokenizer.add_tokens(["<another>"])
    drafter.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(tmp_path)
    drafter.save_pretrained(tmp_path)
    worker = Worker()
    worker.load(target, str(tmp_path), [], "float32", "cpu")

    def generate(**keywords):
        keywords |= {"assistant_model": str(tmp_path), "max_new_tokens": 8, "pad_token_id": 0}
        return worker.generate(list(range(40, 50)), keywords, None, 0, 0)

    first = generate(do_sample=False)
    assert len(generate(do_sample=True)["tokens"]) == 8
    assert generate(do_sample=False) == first
