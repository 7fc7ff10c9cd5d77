"""Whisper, which writes down speech, with the weight names of transformers."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import nn
from ..data.lengths import IGNORED, ByLength
from ..errors import UsageError
from ..formats.config import Config
from ..ir.types import FLOAT32
from ..ops import Tensor, layout
from ..ops.arguments import shape_error
from ..ops.core import Operand, tensor
from ..ops.elementwise import gelu, where
from ..ops.losses import cross_entropy
from ..ops.random import dropout
from ..pipeline.settings import precision_of
from . import audio
from .activations import activation
from .blocks import AttentionNames, Block, Form, Names, heads_of, real_tokens, through, token_ids
from .cache import Past, attenders
from .generation import Generation
from .gpt2 import learned_positions
from .saving import Savable
from .source import PREPROCESSOR
from .transcription import Vocabulary, transcript

_SELF, _CROSS = (
    AttentionNames(f"{x}.q_proj", f"{x}.k_proj", f"{x}.v_proj", f"{x}.out_proj", f"{x}_layer_norm")
    for x in ("self_attn", "encoder_attn")
)
# Of other heads, of the first values, of masking that is off, and those that transformers does not read either.
_HARMLESS = (
    *("use_weighted_layer_sum", "classifier_proj_size", "median_filter_width", "init_std", "forced_decoder_ids"),
    *("mask_time_prob", "mask_time_length", "mask_time_min_masks", "mask_feature_prob", "mask_feature_length"),
    *("mask_feature_min_masks", "scale_embedding", "num_hidden_layers"),
)


def _form(config: Config, side: str) -> Form:
    width, rate = config.size("d_model"), config.probability("dropout", 0)
    config.choice(f"{side}_layerdrop", [0.0])
    return Form(
        Names(_SELF, "fc1", "fc2", "final_layer_norm", _CROSS if side == "decoder" else None),
        width,
        config.size(f"{side}_ffn_dim"),
        heads_of(config, f"{side}_attention_heads", width),
        1e-5,
        activation(config, "activation_function", "gelu"),
        norm_first=True,
        score_dropout=config.probability("attention_dropout", 0),
        attention_dropout=rate,
        mlp_dropout=rate,
        hidden_dropout=config.probability("activation_dropout", 0),
        biases=(True, False, True),
    )


class _Encoder(nn.Module):
    """Maps (batch, bands, frames) features to (batch, frames / 2, width) hidden states."""

    def __init__(self, config: Config) -> None:
        self.form = form = _form(config, "encoder")
        self.bands, self.frames = config.size("num_mel_bins", 80), 2 * config.size("max_source_positions", 1500)
        self.conv1 = nn.Conv1d(self.bands, form.width, 3, padding=1)
        self.conv2 = nn.Conv1d(form.width, form.width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(self.frames // 2, form.width).freeze()  # sines and cosines
        self.layers = [Block(form) for _ in range(config.depth("encoder_layers"))]
        self.layer_norm = nn.LayerNorm(form.width)

    def forward(self, input_features: Operand) -> Tensor:
        if (x := tensor(input_features)).shape[1:] != (self.bands, self.frames):
            raise shape_error("Whisper", f"needs (batch, {self.bands}, {self.frames}) features from .features", x)
        x = gelu(self.conv2(gelu(self.conv1(x)))).swapaxes(1, 2) + self.embed_positions.weight
        return self.layer_norm(through(self.layers, dropout(x, self.form.mlp_dropout)))


class _Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        self.form = form = _form(config, "decoder")
        size = config.size("vocab_size")
        pad = None if config.values.get("pad_token_id") is None else config.size("pad_token_id", None, 0, size - 1)
        self.embed_tokens = nn.Embedding(size, form.width, pad)
        self.embed_positions = nn.Embedding(config.size("max_target_positions", 448), form.width)
        self.layers = [Block(form) for _ in range(config.depth("decoder_layers"))]
        self.layer_norm = nn.LayerNorm(form.width)

    def keys_and_values(self, heard: Tensor) -> list[list[Tensor]]:
        """What each block attends to of the encoder's result."""
        return [block.keys_and_values(_CROSS, heard) for block in self.layers]

    def forward(
        self, ids: Tensor, encoded: Sequence[Sequence[Tensor]], mask: Tensor | None = None, past: Past | None = None
    ) -> Tensor:
        x = self.embed_tokens(ids) + learned_positions("Whisper", self.embed_positions.weight, ids, past)
        x = dropout(x, self.form.mlp_dropout)
        for block, attend, seen in zip(self.layers, attenders(past, mask), encoded):
            x = block(x, partial(attend, causal=True), seen)
        return self.layer_norm(x)


class _Body(nn.Module):
    def __init__(self, config: Config) -> None:
        self.encoder, self.decoder = _Encoder(config), _Decoder(config)


class _Recordings(ByLength):
    """Features are computed as they are needed, because each example's take a megabyte."""

    _prefetched = True

    def __init__(self, features: Callable[[int], np.ndarray], rows: list[np.ndarray], pad: int) -> None:
        self._features, self._rows, self._pad = features, rows, pad
        super().__init__([len(row) - 1 for row in rows], None, "texts")

    def __getitem__(self, numbers: np.ndarray) -> Any:
        rows, features = [self._rows[i] for i in np.ravel(numbers)], [self._features(int(i)) for i in np.ravel(numbers)]
        return {
            "input_features": np.reshape(features, (*np.shape(numbers), *features[0].shape)),
            "decoder_input_ids": self._padded(numbers, (row[:-1] for row in rows), self._pad),
            "labels": self._padded(numbers, (row[1:] for row in rows), IGNORED),
        }


class Whisper(Savable):
    """The Whisper model for speech recognition.

    A recording's `samples` are one row of floats from −1 to 1, such as `soundfile.read` gives for one channel. `rate`
    is the number of samples in a second.
    """

    _architecture, _body, _output = "WhisperForConditionalGeneration", "model", "proj_out"
    _unadapted = ("proj_out",)
    _generation = Generation({}, "")

    def __init__(self, config: Config) -> None:
        self.model = _Body(config)
        table, self.context = self.model.decoder.embed_tokens, self.model.decoder.embed_positions.num_embeddings
        self.proj_out = nn.Linear(table.embedding_dim, table.num_embeddings, bias=False)
        if config.flag("tie_word_embeddings", True):
            self.proj_out.weight = table.weight
        self._start = config.size("decoder_start_token_id", 50257, 0, table.num_embeddings - 1)
        config.choice("is_encoder_decoder", [True])
        config.choice("apply_spec_augment", [False])
        config.ignore(*_HARMLESS)

    def forward(
        self,
        input_features: Operand,
        decoder_input_ids: Operand = None,
        decoder_attention_mask: Operand = None,
        labels: Operand = None,
    ) -> Tensor:
        """Returns the logits of each next token. With `labels` it returns the loss.

        Args:
            input_features: A batch of `features`, of shape (batch, bands, frames).
            decoder_input_ids: Token ids of shape (batch, time). With `labels` they may be left out, and are then the
                labels one place later.
            decoder_attention_mask: No token sees the places where it is 0.
        """
        if decoder_input_ids is None:
            if labels is None:
                raise UsageError("Whisper needs decoder_input_ids, or else labels, and then no loss=")
            earlier = token_ids("Whisper", labels, self.context)
            earlier = layout.concat([np.full((len(earlier), 1), self._start, np.int32), earlier], 1)[:, :-1]
            decoder_input_ids = where(earlier == IGNORED, self.model.decoder.embed_tokens.padding_idx or 0, earlier)
        ids, decoder = token_ids("Whisper", decoder_input_ids, self.context), self.model.decoder
        if len(heard := self.model.encoder(input_features)) != len(ids):
            raise shape_error("Whisper", "needs a row of ids for each recording", tensor(input_features), ids)
        mask = real_tokens("Whisper", "decoder_attention_mask", decoder_attention_mask, ids)
        logits = self.proj_out(decoder(ids, decoder.keys_and_values(heard), mask))
        return logits if labels is None else cross_entropy(logits, labels)

    def _log_mel(self, samples: np.ndarray, rate: int) -> np.ndarray:
        settings = Config(
            json.loads(self._companions.get(PREPROCESSOR, b"{}")), f"the {PREPROCESSOR} of {self._source}"
        )
        for key, value in {"sampling_rate": audio.RATE, "n_fft": audio.WINDOW, "hop_length": audio.HOP}.items():
            settings.choice(key, [value])
        return audio.log_mel(audio.resampled(samples, rate), self.model.encoder.bands, self.model.encoder.frames)

    def _one_window(self, samples: Any, rate: int, what: str) -> np.ndarray:
        samples, most = audio.checked_sound(samples, what), self.model.encoder.frames * audio.HOP
        if audio.length_at_rate(len(samples), rate) > most:
            seconds = f"{len(samples) / rate:g} seconds, but Whisper hears {most / audio.RATE:g} at once"
            raise UsageError(f"{what} lasts {seconds}; cut it, or check its rate=")
        return samples

    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._generation, len(self.proj_out.weight))

    def features(self, samples: Any, rate: int = audio.RATE) -> np.ndarray:
        """Returns the log-mel features of up to 30 seconds of `samples` at that `rate`, of shape (bands, 3000)."""
        return self._log_mel(self._one_window(samples, rate, "the recording"), rate)

    def transcribe(
        self,
        samples: Any,
        rate: int = audio.RATE,
        *,
        language: str | None = None,
        task: str | None = None,
        device: str = "auto",
        precision: str = FLOAT32,
    ) -> np.ndarray:
        """Returns the token ids of the words in a recording of any length.

        It always takes the likeliest token. It has no beam search, does not retry at a higher temperature, and returns
        no timestamps. Past 30 seconds it goes on from the end of the last whole phrase, as `transformers` does.

        Args:
            samples, rate: One recording.
            language: A code such as "de". By default the model finds the language.
            task: "translate" gives English.
            device, precision: As for `mn.compile`.
        """
        prompt = (vocabulary := self._vocabulary()).prompt(language, task)
        features = self._log_mel(audio.checked_sound(samples, "the recording"), rate)
        return np.array(transcript(self, features, vocabulary, prompt, device, precision_of(precision)), np.int32)

    def dataset(
        self,
        recordings: Sequence[Any],
        texts: Sequence[str],
        tokenizer: Any,
        rate: int = audio.RATE,
        *,
        language: str | None = None,
        task: str | None = None,
    ) -> ByLength:
        """Returns a data set for fine-tuning, with `mn.fit` and `loss=mn.cross_entropy`.

        Args:
            recordings, rate: Recordings of up to 30 seconds each.
            texts: What each of them says.
            tokenizer: The model's own.
            language, task: As for `transcribe`. A multilingual model needs the language here.
        """
        if isinstance(texts, str) or not len(texts) or len(texts) != len(recordings):
            raise UsageError(
                "Whisper: a data set needs a list of at least one recording, and one with the text of each"
            )
        if None in (prompt := (vocabulary := self._vocabulary()).prompt(language, task)):
            raise UsageError('Whisper: a data set needs the language of its recordings, such as language="en"')
        prompt, rows = prompt + [vocabulary.untimed] * bool(vocabulary.untimed), []
        recordings = getattr(recordings, "iloc", recordings)  # by position, whatever the index of a pandas column
        for i, text in enumerate(texts):
            self._one_window(recordings[i], rate, f"recordings[{i}]")
            if not isinstance(text, str):
                raise UsageError(f"texts[{i}] must be a string, not {text!r:.60}")
            words = [
                x for x in tokenizer.encode(f" {text.strip()}".rstrip()) if x < vocabulary.end
            ]  # as it writes them
            if len(words) > (most := self.context - len(prompt)):
                raise UsageError(f"texts[{i}] has {len(words)} tokens, but Whisper writes at most {most} at once")
            rows.append(np.array([*prompt, *words, vocabulary.end]))
        return _Recordings(lambda i: self.features(recordings[i], rate), rows, vocabulary.end)
