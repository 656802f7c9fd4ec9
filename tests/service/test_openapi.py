import json
import subprocess
import sys
from pathlib import Path

from evalsinks_service.http.routes import ROUTES


def with_short_lists(document):
    """A report's lists nest four deep. Long ones are slow to make, and are refused at their first bad item anyway."""
    for name in ("Report", "NewSamples", "Sample", "Assessment", "Finding"):
        for field in document["components"]["schemas"][name]["properties"].values():
            if field.get("type") == "array":
                field["maxItems"] = 2
    return document


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(service, tmp_path):
    document = service.get("/openapi.json").json
    assert sum(map(len, document["paths"].values())) == len(ROUTES)
    example = document["paths"]["/v1/reports"]["post"]["requestBody"]["content"]["application/json"]["example"]
    (tmp_path / "openapi.json").write_text(json.dumps(with_short_lists(document)))
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = f"""--url {service.url} --checks {checks} --phases examples,fuzzing --max-examples 8 --seed 1
        --generation-database none --suppress-health-check all"""
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", *options.split()]
    command += ["--header", f"Authorization: Bearer {service.token}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    assert f"Tested: {len(ROUTES)}" in result.stdout
    assert service.get(f"/v1/deliveries/{service.post('/v1/reports', example).json['id']}?wait=60").json["ok"]
    assert [line for line in service.log if line["level"] == "error"] == []
