from evalsinks import Assessment, Measurement, Report, Sample


def sample(scenario, status="pass", score=None, *, trial=0, evaluator="judge", revision="v1", unit="ratio"):
    if status == "timeout":
        return Sample(scenario_id=scenario, trial_index=trial, target_error="timeout")
    measurements = [] if score is None else [Measurement(name="score", value=score, unit=unit)]
    assessment = Assessment(evaluator=evaluator, revision=revision, status=status, measurements=measurements)
    return Sample(scenario_id=scenario, trial_index=trial, assessments=[assessment])


def report(*samples, id="nightly", suite="support", target="agent-7"):
    return Report.build(id=id, suite=suite, target=target, samples=samples)
