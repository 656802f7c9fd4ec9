"""Stream a pydantic-evals evaluation to EVALSINKS_TO, or else ./reports: `python examples/pydantic_evaluation.py`."""

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import EqualsExpected

from evalsinks.integrations.pydantic_evals import record

dataset = Dataset(
    name="capitals",
    cases=[
        Case(name="france", inputs="What is the capital of France?", expected_output="Paris"),
        Case(name="peru", inputs="What is the capital of Peru?", expected_output="Lima"),
    ],
    evaluators=[EqualsExpected()],
)


async def always_paris(question):
    return "Paris"


dataset.evaluate_sync(always_paris, lifecycle=record(dataset, target="always-paris")).print()
