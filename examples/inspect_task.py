"""An ordinary Inspect task, on the mock model. Nothing in it mentions evalsinks:

EVALSINKS_TO=reports inspect eval examples/inspect_task.py
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate


def always_paris(*_):
    output = ModelOutput.from_content("mockllm", "Paris")
    output.usage = ModelUsage(input_tokens=8, output_tokens=1, total_tokens=9)
    return output


@task
def capitals():
    dataset = [
        Sample(id="france", input="What is the capital of France?", target="Paris"),
        Sample(id="peru", input="What is the capital of Peru?", target="Lima"),
    ]
    model = get_model("mockllm/model", custom_outputs=always_paris)
    return Task(dataset, solver=generate(), scorer=includes(), model=model)
