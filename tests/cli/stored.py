from pathlib import Path

from evalsinks import BlockingRouter, encode

HOSTILE = "\x1b[2J\x1b]0;x\x07[bold red]\u202e<img src=x> | @team #12 `a` **b** [c](//d) \\|\n# e"
ADDRESS = "ann@corp-mail.com"


def save(name, report):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(encode(report))
    return name


def crash(store, *samples, id="nightly"):
    with BlockingRouter(store) as router:
        try:
            with router.run(id=id, suite="support", target="agent-7") as run:
                for sample in samples:
                    run.add(sample)
                raise LookupError
        except LookupError:
            pass


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]
