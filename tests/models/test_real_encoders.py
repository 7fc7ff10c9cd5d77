"""Published encoders against transformers. They are fetched from the Hugging Face Hub; `-s` shows the errors."""

import re
import shutil
import subprocess
import wave

import numpy as np
import pytest
import torch
import transformers

from meganeura.models import from_pretrained, load_tokenizer
from tests.models import encoders
from tests.support import run_python

pytestmark = pytest.mark.slow

WHISPER = "openai/whisper-tiny"
MODELS = {
    "google-bert/bert-base-uncased": "BertForMaskedLM",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "DistilBertForSequenceClassification",
    "FacebookAI/roberta-base": "RobertaForMaskedLM",
    "dslim/bert-base-NER": "BertForTokenClassification",
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    WHISPER: encoders.WHISPER,
}
TEXTS = ["Meganeura was a dragonfly as wide as a crow, and it hunted other insects.", "A dull film."]


def melody(seconds):
    time = np.arange(16000 * seconds) / 16000
    return (0.3 * np.sin(2 * np.pi * time * 220 * (1 + np.floor(time * 3) % 4)) * (time % 1 < 0.7)).astype(np.float32)


def inputs_of(name, model):
    if "vit" in name:
        return {"pixel_values": np.random.default_rng(0).uniform(-1, 1, (2, 3, 224, 224)).astype(np.float32)}
    if name == WHISPER:
        batch = model.dataset([melody(3), melody(1)], TEXTS, load_tokenizer(name), language="en")[np.arange(2)]
        return {"input_features": batch["input_features"], "decoder_input_ids": batch["decoder_input_ids"]}
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, TEXTS[1:] * 2, padding=True, return_tensors="np")
    return {key: x for key, x in batch.items() if "distil" not in name or key != "token_type_ids"}


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model(name, tmp_path):
    model, theirs = from_pretrained(name), getattr(transformers, MODELS[name]).from_pretrained(name)
    logits, worst = encoders.errors(model, theirs, inputs := inputs_of(name, model), "cpu")
    print(f"\n{name}: logits {logits:.1e}, worst parameter's gradient {worst:.1e}")
    assert logits < 1e-4 and worst < 1e-3
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(
        encoders.result(encoders.saved(tmp_path), inputs), encoders.result(theirs, inputs), atol=1e-4
    )
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders
    if "vit" not in name:
        tokenizers = (transformers.AutoTokenizer.from_pretrained(x) for x in (name, tmp_path))
        np.testing.assert_equal(*(x.encode(TEXTS[0]) for x in tokenizers))


def spoken(text, folder, voice="rms"):
    """Samples and their rate, from a speech synthesizer."""
    if not shutil.which("flite"):
        pytest.skip("needs the program flite")
    subprocess.run(["flite", "-voice", voice, "-t", text, "-o", folder / "speech.wav"], check=True)
    with wave.open(str(folder / "speech.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768), file.getframerate()


def test_whisper_understands_a_telephone(tmp_path):
    sound, rate = spoken(text := "Please bring me a cup of coffee.", tmp_path, "kal")
    ids = from_pretrained(WHISPER).transcribe(sound, rate, device="cpu")
    assert rate == 8000 and load_tokenizer(WHISPER).decode(ids).strip() == text


@pytest.mark.parametrize(("kind", "seconds"), [("melody", 4), ("melody", 40), ("speech", 4), ("speech", 47)])
def test_whisper_hears_what_transformers_does(kind, seconds, tmp_path):
    heroes = enumerate(["horse", "rabbit", "farmer", "teacher", "fox", "doctor", "tiger", "sailor"], 1)
    story = "This is sentence number {}, and it tells of a {} that lived near the river a long time ago."
    story = " ".join(story.format(*x) for x in heroes)
    sound = melody(seconds) if kind == "melody" else spoken(story, tmp_path)[0][: 16000 * seconds]
    model, theirs = from_pretrained(WHISPER), transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extractor(sound, sampling_rate=16000, truncation=False, return_tensors="pt").input_features
    if seconds < 30:
        np.testing.assert_allclose(model.features(sound), features[0], atol=1e-4)
    ids = theirs.generate(features, attention_mask=torch.ones_like(features[:, 0]), return_timestamps=seconds > 30)
    expected = [x for x in ids[0].tolist() if x < theirs.config.eos_token_id]
    assert expected and model.transcribe(sound, device="cpu").tolist() == expected


def test_the_example(tmp_path):
    words = {"good": ["wonderful", "superb", "a delight", "great"], "bad": ["awful", "dull", "a waste", "poor"]}
    things = "film", "book", "meal", "hotel", "concert", "trip", "play", "song", "game", "show"
    rows = [f'"The {x} was, I think, {word}.",{label}' for label in words for word in words[label] for x in things]
    (tmp_path / "texts.csv").write_text("\r\n".join(["text,label", *rows]), encoding="utf-8-sig")
    options = "--out", tmp_path / "out", "--epochs", 5, "--device", "cpu"
    output = run_python("examples/text_classifier.py", tmp_path / "texts.csv", *options)
    assert float(re.search(r"accuracy (\S+)", output)[1]) > 0.9
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"))
    assert [x["label"] for x in classify(["The party was excellent.", "The party was terrible."])] == ["good", "bad"]


def test_the_benchmark(tmp_path):
    encoders.tiny("DistilBertForSequenceClassification", tmp_path, dropout=0.1)
    options = "--model", tmp_path, "--seconds", 0.01, "--batch", 2, "--length", 8
    assert "| 2 × 8 |" in run_python("-m", "benchmarks.classifier", *options)
