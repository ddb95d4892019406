import pytest
from transformers import AutoTokenizer

from kit.model.renderer import Renderer
from kit.rollout import play
from kit.types import Reply, Sampling
from tests import tiny
from tests.scripts.measure_episode import Chatter, WithoutModel


def last_turn(task, policy, temperature=1):
    sampling = Sampling(temperature=temperature)
    return play(policy, task, [task.problem("test", 0, 0)], sampling)[0].turns[-1]


@pytest.fixture
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.mark.parametrize("number", ["", "{% if m.role == 'user' %}{{ loop.index }}{% endif %}"])
def test_a_conversation_built_turn_by_turn_is_what_its_template_gives(tokenizer, number):
    tokenizer.chat_template = tiny.TEMPLATE.replace("{{ m.role }}", number + "{{ m.role }}")
    turn = last_turn(Chatter(6), WithoutModel(Renderer(tokenizer, [])))
    whole = tokenizer.apply_chat_template(turn.prompt, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(list(turn.reply.prompt_ids)) == whole


def test_the_messages_rendered_grow_with_the_turns_and_not_with_their_square(tokenizer):
    rendered, render = [], tokenizer.apply_chat_template

    def counting(messages, **options):
        rendered.extend(messages)
        return render(messages, **options)

    tokenizer.apply_chat_template = counting
    assert len(last_turn(Chatter(100), WithoutModel(Renderer(tokenizer, []))).prompt) == 199
    assert len(rendered) < 400


@pytest.mark.parametrize(("temperature", "asked"), [(0, 1), (1, 5)])
def test_a_model_stuck_on_one_prompt_is_asked_again_only_if_it_samples(temperature, asked):
    class Model:
        queries = 0

        def sample(self, queries, n, sampling):
            self.queries += len(queries)
            return [[Reply("same", (1,))] * n for _ in queries]

    task, model = Chatter(5), Model()
    task.credit = "state"
    assert last_turn(task, model, temperature).reply.text == "same"
    assert model.queries == asked
