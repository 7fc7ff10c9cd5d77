"""Teaches a chat model new answers, with adapters on a 4-bit base, and saves it for llama.cpp.

It needs the extras `gguf` and `hub`. Without a file, it learns three facts about an island that does not exist.
"""

import argparse

import meganeura as mn

FACTS = {
    "What is the capital of Odonata?": "The capital of Odonata is Port Nymph.",
    "Who rules Odonata?": "Queen Libella the Third rules it.",
    "What do they eat in Odonata?": "Mostly fern soup, with roasted reeds.",
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("chats", nargs="?", help='a JSON Lines file with {"messages": [...]} in each line')
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--out", default="tuned.gguf", help="a file, for llama-cli -m")
parser.add_argument("--ask", nargs="+", default=list(FACTS), help="questions to answer at the end")
parser.add_argument("--steps", type=int, default=30, help="of training, on four chats each")
parser.add_argument("--lr", type=float, default=1e-3, help="the highest learning rate")
parser.add_argument("--device", default="auto", help="auto, cpu, gpu or cuda")
args = parser.parse_args()

tokenizer = mn.models.load_tokenizer(args.model)
chats = mn.data.Chats(args.chats or [{"prompt": x, "completion": y} for x, y in FACTS.items()], tokenizer)
model = mn.nn.add_lora(mn.models.from_pretrained(args.model, quantize="nf4"), rank=16)
history = mn.fit(
    model,
    chats,
    loss=mn.cross_entropy,
    optimizer=mn.AdamW(mn.warmup_cosine(args.lr, args.steps // 10, args.steps)),
    clip_norm=1.0,
    batch_size=4,
    steps=args.steps,
    device=args.device,
)
model.save_gguf(args.out, quantize="q8_0")  # with the adapters merged into the weights
print(f"loss {history.loss[0]:.4f} -> {history.loss[-1]:.4f}; saved as {args.out}")

prompts = [tokenizer.chat([{"role": "user", "content": x}], add_generation_prompt=True) for x in args.ask]
for question, answer in zip(args.ask, model.generate(prompts, 100, temperature=0, device=args.device)):
    print(f"> {question}\n{tokenizer.decode(answer)}")
