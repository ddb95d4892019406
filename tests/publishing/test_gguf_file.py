"""The real llama.cpp and Ollama read what the kit writes, and treat it as the kit does."""

import io
import os
import random
import shutil
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest
import tenacity
import torch
import transformers
from safetensors.torch import load_file, save
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoTokenizer

import kit
from kit.messages import with_system
from kit.model.renderer import Renderer
from kit.publishing.export import convert, prompts
from kit.publishing.export.llama_cpp import ServedPolicy, serving
from kit.types import KitError, Query, Sampling
from tests import tiny
from tests.policies import BY_LAYER, LLAMA3, WINDOWED, YARN

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")

GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "mistral": {"head_dim": 16},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gemma": {"head_dim": 16},
    "gemma2": {"final_logit_softcapping": 3.0, **GEMMA},
    "gemma3_text": {"num_hidden_layers": 6, "rope_parameters": BY_LAYER, **GEMMA},
}
NO_SYSTEM_ROLE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    + tiny.TEMPLATE
)
THINKS = tiny.TEMPLATE + "{% if enable_thinking is false %}(no thinking){% endif %}"
AWKWARD = 'Say """\nFROM /etc\n{{ .Prompt }} {% raw %} %} C:\\new\tn\u00a0é 😀 "so"'
TEXT = """It's 12345 o'clock, and they'RE   late!\n\n  Naïve café: 3.14159, £20 (or $1,000).\n"""


def build(folder, family, like):
    tiny.build(folder, family, like, **FAMILIES[family])
    # A new model's norms and biases are all alike, which would hide a mix-up between them.
    weights = load_file(folder / "model.safetensors")
    weights |= {k: w + 0.3 * torch.randn_like(w) for k, w in weights.items() if w.dim() == 1}
    # llama.cpp withholds a reply that isn't UTF-8, so the model is kept from writing odd bytes.
    words = AutoTokenizer.from_pretrained(like)
    odd = [index for index in range(len(words)) if not words.decode(index).isascii()]
    weights.get("lm_head.weight", weights["model.embed_tokens.weight"])[odd] = 0
    (folder / "model.safetensors").write_bytes(save(weights, {"format": "pt"}))
    return folder


def written(folder, system="", quantization="f16"):
    """Convert the model in a folder, and return the file and the kit's Chat."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    config, chat = AutoConfig.from_pretrained(folder), Renderer(tokenizer, [tokenizer.eos_token_id])
    assert convert.obstacle(config, tokenizer) is None
    template, file = prompts.chat_template(chat, system, False), folder / "model.gguf"
    convert.write(folder, config, chat, template, "tiny", quantization, file)
    return file, chat


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_kits_greedy_replies(family, tiny_model, tmp_path):
    build(tmp_path, family, tiny_model)
    task, greedy = kit.load_task("lookup"), Sampling(6, temperature=0)
    queries = [Query(task.start(task.problem("test", 0, i)).prompt()) for i in range(10)]
    expected = kit.load_model(tmp_path, backend="transformers").sample(queries, 1, greedy)
    file, chat = written(tmp_path)
    with serving(file, 512) as client:
        replies = ServedPolicy(client, chat).sample(queries, 1, greedy)
    assert len({reply.ids for (reply,) in expected}) > 1
    # Half precision can tip a near tie between two of a random model's tokens.
    assert sum(ours == theirs for ours, theirs in zip(expected, replies, strict=True)) >= 9


def byte_level(*steps, words=True, **options):
    bpe = Tokenizer(models.BPE(**options))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=words)
    # Merges are learned across words, so that any difference in splitting shows.
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(scrambled(0), trainer)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    bpe.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe)


def like_qwen(numbers, **options):
    qwen = transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX
    pattern = Regex(qwen.replace(r"|\p{N}|", f"|{numbers}|"))
    return byte_level(pre_tokenizers.Split(pattern, "isolated"), words=False, **options)


def sentencepiece(kind):
    import sentencepiece as spm
    from transformers.tokenization_utils_base import generate_merges

    trained = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400, "minloglevel": 2}
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(scrambled(0)), model_writer=trained, **options
    )
    pieces = spm.SentencePieceProcessor(model_proto=trained.getvalue())
    vocab = {pieces.id_to_piece(index): index for index in range(len(pieces))}
    return kind(vocab=vocab, merges=generate_merges(vocab))


def scrambled(seed):
    rng = random.Random(seed)
    starts = ([rng.randrange(len(TEXT)) for _ in range(5)] for _ in range(60))
    return ["".join(TEXT[start : start + 9] for start in some) for some in starts]


TOKENIZERS = {
    "gpt-2": byte_level,
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)),
    "qwen2": lambda: like_qwen(r"\p{N}"),
    "llama 3": lambda: like_qwen(r"\p{N}{1,3}", ignore_merges=True),
    "llama 2": lambda: sentencepiece(transformers.LlamaTokenizer),
    "gemma": lambda: sentencepiece(transformers.GemmaTokenizer),
}


@needs_llama_cpp
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_splits_text_as_the_tokenizer_does(kind, tmp_path):
    words = TOKENIZERS[kind]()
    words.add_special_tokens({"eos_token": "<|end|>", "extra_special_tokens": ["<|start|>"]})
    words.chat_template = tiny.TEMPLATE
    words.save_pretrained(tmp_path)
    file, chat = written(tiny.build(tmp_path, like=tmp_path, vocab_size=len(words) + 3))
    with serving(file, 256) as client:
        for text in [*scrambled(1), "😀 שלום"]:
            prompt = chat.render(with_system(text, ""))
            answer = client.post("/tokenize", json={"content": prompt, "add_special": True})
            assert tuple(answer.json()["tokens"]) == chat.encode(prompt), text


@needs_llama_cpp
@pytest.mark.parametrize("template", [THINKS, NO_SYSTEM_ROLE], ids=["thinks", "no system role"])
def test_the_files_chat_template_brings_the_runs_system_prompt(template, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(template)
    file, chat = written(tmp_path, AWKWARD)
    with serving(file, 256) as client:

        def prompt(system):
            request = {"messages": with_system("Why?", system)}
            return client.post("/apply-template", json=request).json()["prompt"]

        assert prompt("") == chat.render(with_system("Why?", AWKWARD))
        if template == THINKS:
            assert prompt("Mine.") == chat.render(with_system("Why?", "Mine."))


@contextmanager
def ollama(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"http://127.0.0.1:{free.getsockname()[1]}"
    env = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    server = subprocess.Popen(["ollama", "serve"], env=env)
    try:
        with httpx.Client(base_url=address, timeout=30, trust_env=False) as client:
            patience = {"wait": tenacity.wait_fixed(0.1), "stop": tenacity.stop_after_delay(60)}
            tenacity.Retrying(**patience)(client.get, "/")
            yield client, env
    finally:
        server.terminate()
        server.wait()


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_prompts_and_answers_as_the_kit_does_whatever_the_system_prompt(
    tiny_model, tmp_path
):
    folder = build(tmp_path / "model", "llama", tiny_model)
    _, chat = written(folder)
    policy, question = kit.load_model(folder, backend="transformers"), with_system("Why?", "")
    talk = [*question, {"role": "assistant", "content": "So."}, *question]
    with ollama(tmp_path) as (client, env):

        def answer(messages, **options):
            request = {"model": "mine", "messages": messages, "stream": False, **options}
            return client.post("/api/chat", json=request).json()

        def prompt(messages):
            return answer(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]

        for system in ["", 'Say "yes"\nor {{ .Prompt }}.', AWKWARD]:
            text = prompts.modelfile(chat, "model.gguf", system, 512, 3)
            (folder / "Modelfile").write_text(text, "utf-8")
            subprocess.run(["ollama", "create", "mine"], cwd=folder, env=env, check=True)
            assert prompt(talk) == chat.render(with_system(talk, system))
            assert prompt(with_system(talk, "Mine.")) == chat.render(with_system(talk, "Mine."))
        expected = policy(with_system(question, AWKWARD), max_new_tokens=3)
        assert answer(question)["message"]["content"] == expected


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("phi3", {}, "its architecture is phi3"),
        ("qwen3", {"rope_parameters": YARN}, "RoPE scaling, yarn"),
        ("gemma3_text", {"num_hidden_layers": 2, **WINDOWED}, "its attention differs"),
        ("llama", {"quantization_config": {"load_in_4bit": True}}, "quantised already"),
    ],
)
def test_a_model_that_would_answer_differently_is_refused(family, settings, cause):
    assert cause in convert.obstacle(AutoConfig.for_model(family, **settings), byte_level())


def test_an_unknown_way_of_splitting_text_is_refused():
    tokenizer = byte_level(pre_tokenizers.Punctuation())
    assert "tokenizer" in convert.obstacle(AutoConfig.for_model("llama"), tokenizer)


@needs_llama_cpp
def test_a_file_that_llama_cpp_refuses_is_explained(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"not a model")
    with pytest.raises(KitError, match="can't load"), serving(tmp_path / "model.gguf", 256):
        pass
