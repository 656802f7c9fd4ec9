"""Send any runner's results from Python: `python examples/import_results.py examples/scores.csv`."""

import sys

from evalsinks import BlockingRouter
from evalsinks.integrations.importers import ImportOptions, read_results

with BlockingRouter() as router:
    for report, status in read_results(sys.argv[1], ImportOptions(pass_if=["f1>=0.5"])):
        receipt = router.write_report(report, status=status).wait(timeout=30)
        print(f"{report.id}: {report.summary.samples} samples, {status}, {'delivered' if receipt.ok else 'pending'}")
