"""A tiktoken tokenizer that needs of transformers what Moonlight's does."""

import shutil
from pathlib import Path

import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode
from transformers.tokenization_utils import PreTrainedTokenizer


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file, added_tokens_decoder=None, **kwargs):
        special = {token.content: number for number, token in added_tokens_decoder.items()}
        ranks, letters = load_tiktoken_bpe(vocab_file), bytes_to_unicode()
        self.vocab_file = vocab_file
        self.encoding = tiktoken.Encoding("tiny", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens=special)
        self.pieces = [
            "".join(letters[byte] for byte in self.encoding.decode_single_token_bytes(number))
            for number in range(self.encoding.n_vocab)
        ]
        self.numbers = {piece: number for number, piece in enumerate(self.pieces)}
        super().__init__(added_tokens_decoder=added_tokens_decoder, **kwargs)

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return dict(self.numbers)

    def _tokenize(self, text, **_):
        return [self.pieces[number] for number in self.encoding.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return self.numbers.get(token, self.numbers["[UNK]"])

    def _convert_id_to_token(self, number):
        return self.pieces[number]

    def convert_tokens_to_string(self, tokens):
        return self.encoding.decode([self.numbers[token] for token in tokens])

    def save_vocabulary(self, folder, filename_prefix=None):
        return (shutil.copy(self.vocab_file, Path(folder, "tiktoken.model")),)
