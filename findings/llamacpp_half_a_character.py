"""llama.cpp: `/completion` answers HTTP 500 when the output begins inside a UTF-8 character.

The server parses even a plain completion as a chat message, and `common_chat_peg_parse` throws on bytes that are not
UTF-8. Here the prompt ends with the first byte of `é`. The control generates both bytes. It needs no speculation.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import llama
from findings.common import main


def compare() -> tuple[object, object]:
    first, second = (128 + byte for byte in "é".encode())
    with llama("llama-bytes") as server:
        whole = server.outcome("/completion", prompt=[10], n_predict=2, grammar='root ::= "é"')
        return whole, server.outcome("/completion", prompt=[10, first], n_predict=1, logit_bias=[[second, 100]])


if __name__ == "__main__":
    main(compare)
