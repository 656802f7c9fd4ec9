"""Fake credentials and personal data, built at run time so that no scanner finds one in the repository.

`credentials()` and `personal_data()` give values that are recognised wherever they stand. `in_context()` gives those
that only their surroundings give away. The same seed gives the same values.
"""

import base64
import json
import random
import string
import textwrap
import uuid
from typing import NamedTuple

ALNUM = string.ascii_letters + string.digits
URL64 = ALNUM + "-_"
BASE64 = ALNUM + "+/"
HEX = "0123456789abcdef"
LOWER = string.ascii_lowercase + string.digits


class Fake(NamedTuple):
    name: str
    kind: str  # The kind that its marker names.
    value: str


class Planted(NamedTuple):
    name: str
    text: str
    value: str  # The part of the text that must not survive.


class _Dice(random.Random):
    def __call__(self, length, alphabet=ALNUM):
        return "".join(self.choices(alphabet, k=length))

    def uuid(self):
        return str(uuid.UUID(int=self.getrandbits(128), version=4))


def _jwt(run):
    parts = ({"alg": "HS256", "typ": "JWT"}, {"sub": run(12)})
    return ".".join([*(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") for p in parts), run(43)])


def private_key(seed=0, label="RSA PRIVATE"):
    body = "\n".join(textwrap.wrap(_Dice(seed)(400, BASE64), 64))
    return f"-----BEGIN {label} KEY-----\n{body}\n-----END {label} KEY-----"


def credentials(seed=0):
    """One fake of each format that has a shape of its own."""
    run = _Dice(seed)
    openai = base64.b64encode(b"OpenAI").decode()
    rows = [
        ("openai project", "openai_key", f"sk-proj-{run(74, URL64)}{openai}{run(74, URL64)}"),
        ("openai service", "openai_key", f"sk-svcacct-{run(58, URL64)}{openai}{run(58, URL64)}"),
        ("openai admin", "openai_key", f"sk-admin-{run(20, URL64)}{openai}{run(20, URL64)}"),
        ("openai legacy", "openai_key", f"sk-{run(20)}{openai}{run(20)}"),
        ("anthropic", "anthropic_key", f"sk-ant-api03-{run(93, URL64)}AA"),
        ("anthropic admin", "anthropic_key", f"sk-ant-admin01-{run(93, URL64)}AA"),
        ("anthropic oauth", "anthropic_key", f"sk-ant-oat01-{run(95, URL64)}"),
        ("google", "google_key", f"AIza{run(35, URL64)}"),
        ("gemini", "google_key", f"AQ.Ab8RN6{run(44, URL64)}"),
        ("google oauth", "google_token", f"ya29.{run(120, URL64)}"),
        ("google client", "google_token", f"GOCSPX-{run(28, URL64)}"),
        ("hugging face", "huggingface_token", f"hf_{run(34, string.ascii_letters)}"),
        ("hugging face org", "huggingface_token", f"api_org_{run(34, string.ascii_letters)}"),
        ("aws key id", "aws_key_id", f"AKIA{run(16, string.ascii_uppercase + '234567')}"),
        ("aws temporary key id", "aws_key_id", f"ASIA{run(16, string.ascii_uppercase + '234567')}"),
        ("aws session", "aws_session_token", f"IQoJb3JpZ2lu{run(400, BASE64)}=="),
        ("bedrock", "bedrock_key", f"ABSK{run(128, BASE64)}"),
        ("bedrock short-term", "bedrock_key", f"bedrock-api-key-{run(300, BASE64)}"),
        ("azure openai", "azure_key", f"{run(52)}JQQJ99{run(26)}"),
        ("typeform", "api_key", f"tfp_{run(44)}"),
        ("circleci", "api_key", f"CCIPAT_{run(22)}_{run(40, HEX)}"),
        ("posthog", "api_key", f"phx_{run(43)}"),
        ("notion legacy", "api_key", f"secret_{run(43)}"),
        ("fly", "api_key", f"fo1_{run(43)}"),
        ("azure entra", "azure_secret", f"{run(3)}8Q~{run(33, URL64 + '.~')}a"),
        ("github", "github_token", f"ghp_{run(36)}"),
        ("github app", "github_token", f"ghs_{run(7, string.digits)}_{_jwt(run)}"),
        ("github fine-grained", "github_token", f"github_pat_{run(22)}_{run(59)}"),
        ("gitlab", "gitlab_token", f"glpat-{run(20, URL64)}"),
        ("gitlab routable", "gitlab_token", f"glpat-{run(40, URL64)}.{run(9, LOWER)}"),
        ("slack bot", "slack_token", f"xoxb-{run(12, string.digits)}-{run(13, string.digits)}-{run(24)}"),
        ("slack app", "slack_token", f"xapp-1-A{run(10, string.digits)}-{run(13, string.digits)}-{run(64, HEX)}"),
        ("stripe", "stripe_key", f"sk_live_{run(24)}"),
        ("stripe restricted", "stripe_key", f"rk_test_{run(99)}"),
        ("groq", "groq_key", f"gsk_{run(52)}"),
        ("xai", "xai_key", f"xai-{run(80)}"),
        ("openrouter", "openrouter_key", f"sk-or-v1-{run(64, HEX)}"),
        ("deepseek", "api_key", f"sk-{run(32, HEX)}"),
        ("moonshot", "api_key", f"sk-{run(48)}"),
        ("minimax", "api_key", f"sk-api-{run(119, URL64)}"),
        ("together", "together_key", f"tgp_v1_{run(43, URL64)}"),
        ("fireworks", "fireworks_key", f"fw_{run(24)}"),
        ("cerebras", "cerebras_key", f"csk-{run(48, LOWER)}"),
        ("perplexity", "perplexity_key", f"pplx-{run(48)}"),
        ("replicate", "replicate_token", f"r8_{run(37)}"),
        ("nvidia", "nvidia_key", f"nvapi-{run(64, URL64)}"),
        ("vercel", "vercel_key", f"vck_{run(56, URL64)}"),
        ("langfuse", "langfuse_key", f"sk-lf-{run.uuid()}"),
        ("langsmith", "langsmith_key", f"lsv2_pt_{run(32, HEX)}_{run(10, HEX)}"),
        ("wandb", "wandb_key", f"wandb_v1_{run(27)}_{run(49)}"),
        ("logfire", "logfire_token", f"pylf_v1_us_{run(44)}"),
        ("databricks", "databricks_token", f"dapi{run(32, HEX)}-2"),
        ("pinecone", "pinecone_key", f"pcsk_{run(6)}_{run(63)}"),
        ("llamacloud", "llamacloud_key", f"llx-{run(48, URL64)}"),
        ("jina", "jina_key", f"jina_{run(60)}"),
        ("tavily", "tavily_key", f"tvly-{run(32)}"),
        ("firecrawl", "firecrawl_key", f"fc-{run(32, HEX)}"),
        ("elevenlabs", "elevenlabs_key", f"sk_{run(48, HEX)}"),
        ("supabase", "supabase_key", f"sbp_{run(40, LOWER)}"),
        ("supabase secret", "supabase_key", f"sb_secret_{run(31, URL64)}"),
        ("npm", "npm_token", f"npm_{run(36)}"),
        ("pypi", "pypi_token", f"pypi-AgE{run(90, URL64)}"),
        ("docker", "docker_token", f"dckr_pat_{run(27, URL64)}"),
        ("sentry", "sentry_token", f"sntryu_{run(64, HEX)}"),
        ("grafana", "grafana_token", f"glc_{run(120, BASE64)}="),
        ("vault", "vault_token", f"hvs.{run(95, URL64)}"),
        ("vault batch", "vault_token", f"hvb.{run(150, URL64)}"),
        ("digitalocean", "digitalocean_token", f"dop_v1_{run(64, HEX)}"),
        ("tailscale", "tailscale_key", f"tskey-auth-{run(12)}-{run(32)}"),
        ("doppler", "doppler_token", f"dp.pt.{run(43)}"),
        ("rubygems", "rubygems_key", f"rubygems_{run(48, HEX)}"),
        ("atlassian", "atlassian_token", f"ATATT3{run(170, URL64)}={run(8, HEX)}"),
        ("postman", "postman_key", f"PMAK-{run(24, HEX)}-{run(34, HEX)}"),
        ("telegram", "telegram_token", f"{run(10, string.digits)}:AA{run(33, URL64)}"),
        ("sendgrid", "sendgrid_key", f"SG.{run(22, URL64)}.{run(43, URL64)}"),
        ("shopify", "shopify_token", f"shpat_{run(32, HEX)}"),
        ("new relic", "newrelic_key", f"NRAK-{run(27, string.ascii_uppercase + string.digits)}"),
        ("terraform", "terraform_token", f"{run(14)}.atlasv1.{run(67)}"),
        ("pulumi", "pulumi_token", f"pul-{run(40, HEX)}"),
        ("planetscale", "planetscale_token", f"pscale_tkn_{run(43, URL64)}"),
        ("buildkite", "buildkite_token", f"bkua_{run(40, HEX)}"),
        ("nuget", "nuget_key", f"oy2{run(43, LOWER)}"),
        ("sourcegraph", "sourcegraph_token", f"sgp_{run(16, HEX)}_{run(40, HEX)}"),
        ("linear", "linear_key", f"lin_api_{run(40)}"),
        ("notion", "notion_token", f"ntn_{run(46)}"),
        ("figma", "figma_token", f"figd_{run(40, URL64)}"),
        ("airtable", "airtable_token", f"pat{run(14)}.{run(64, HEX)}"),
        ("twilio", "twilio_key", f"SK{run(32, HEX)}"),
        ("mailchimp", "mailchimp_key", f"{run(32, HEX)}-us13"),
        ("hubspot", "hubspot_token", f"pat-na1-{run.uuid()}"),
        ("salesforce", "salesforce_token", f"00D{run(12)}!{run(96)}"),
        ("zoho", "zoho_token", f"1000.{run(32, HEX)}.{run(32, HEX)}"),
        ("square", "square_token", f"sq0atp-{run(22, URL64)}"),
        ("heroku", "heroku_key", f"HRKU-{run.uuid()}"),
        ("alibaba", "alibaba_key_id", f"LTAI{run(20)}"),
        ("dropbox", "dropbox_token", f"sl.{run(136, URL64)}"),
        ("sonarqube", "sonarqube_token", f"squ_{run(40, HEX)}"),
        ("discord", "discord_token", f"MT{run(24)}.{run(6, URL64)}.{run(38, URL64)}"),
        ("brevo", "brevo_key", f"xkeysib-{run(64, HEX)}-{run(16)}"),
        ("dynatrace", "dynatrace_token", f"dt0c01.{run(24).upper()}.{run(64).upper()}"),
        ("bcrypt", "password_hash", f"$2b$12${run(53)}"),
        ("jwt", "jwt", _jwt(run)),
        ("private key", "private_key", private_key(seed)),
    ]
    return [Fake(*row) for row in rows]


def api_key(seed=0):
    """One fake key that is safe in a URL, a header and a file name."""
    return f"sk-ant-api03-{_Dice(seed)(93)}AA"


def card_number(seed=0, prefix="4", length=16):
    body = prefix + _Dice(seed)(length - len(prefix) - 1, string.digits)
    total = sum(sum(divmod(int(digit) * (2 - at % 2), 10)) for at, digit in enumerate(reversed(body)))
    return f"{body}{-total % 10}"


def iban(seed=0):
    account = _Dice(seed)(18, string.digits)
    return f"DE{98 - int(f'{account}131400') % 97:02}{account}"


def personal_data(seed=0):
    """One fake of each kind and spelling. Addresses and phone numbers are from ranges reserved for examples."""
    run = _Dice(seed)
    rows = [
        ("email", "email", f"{run(6, string.ascii_lowercase)}.{run(7, string.ascii_lowercase)}@example.com"),
        ("email with a tag", "email", f"o'{run(6, string.ascii_lowercase)}+evals@mail.example.org"),
        ("email with accents", "email", f"zoë{run(6, string.ascii_lowercase)}@example.net"),
        ("visa", "card", card_number(seed)),
        ("mastercard in groups", "card", " ".join(textwrap.wrap(card_number(seed, "51"), 4))),
        ("visa with dashes", "card", "-".join(textwrap.wrap(card_number(seed + 1), 4))),
        ("amex", "card", card_number(seed, "37", 15)),
        ("iban", "iban", iban(seed)),
        ("iban in groups", "iban", " ".join(textwrap.wrap(iban(seed + 1), 4))),
        ("ssn", "ssn", f"{run.randint(100, 665)}-{run.randint(10, 99)}-{run.randint(1000, 9999)}"),
        ("ipv4", "ip", f"203.0.113.{run.randint(1, 254)}"),
        ("ipv6", "ip", f"2001:db8:{run(4, HEX)}::{run(4, HEX)}"),
        ("ipv6 in full", "ip", ":".join(["2001", "0db8", *(run(4, HEX) for _ in range(6))])),
        ("international phone", "phone", f"+44 20 7946 0{run(3, string.digits)}"),
        ("e164 phone", "phone", f"+141555501{run(2, string.digits)}"),
        ("us phone", "phone", f"(415) 555-01{run(2, string.digits)}"),
        ("national phone", "phone", f"020 7946 0{run(3, string.digits)}"),
    ]
    return [Fake(*row) for row in rows]


def in_context(seed=0):
    """Values with no shape of their own, each in a text that shows what it is."""
    run = _Dice(seed)
    word, password = run(9, string.ascii_lowercase), f"{run(5, string.ascii_lowercase)}7!{run(4)}"
    hex32, hex40 = run(32, HEX), run(40, HEX)
    rows = [
        ("aws secret", "aws_secret_access_key = {}", run(40, BASE64)),
        ("aws session", "AWS_SESSION_TOKEN={}", run(300, BASE64)),
        ("azure openai", "api-key: {}", hex32),
        ("azure storage", "AccountName=evals;AccountKey={};EndpointSuffix=core.windows.net", run(86, BASE64) + "=="),
        ("mistral", "MISTRAL_API_KEY={}", run(32)),
        ("cohere", 'Client(api_key="{}")', run(40)),
        ("wandb legacy", "export WANDB_API_KEY={}", hex40),
        ("wandb login", "wandb login {}", hex40),
        ("service's name", 'postmark: "{}"', run.uuid()),
        ("honeycomb", "x-honeycomb-team={}", run(22)),
        ("app id", "https://example.com/v1?appid={}&q=1", hex32),
        ("auth pair", "auth=('jo', '{}')", password),
        ("auth class", 'HTTPBasicAuth("jo", "{}")', password),
        ("kubernetes", "- name: DB_PASSWORD\n  value: {}", password),
        ("next line", "password:\n  {}", password),
        ("list", "api_keys=['{}']", hex32),
        ("piped", "echo {} | docker login --password-stdin", password),
        ("cookie jar", "cookies={{'sid': '{}'}}", hex32),
        ("table", "| password | {} |", password),
        ("one case", "SECRET KEY {}", run(24, "bcdfghjklmnpqrst")),
        ("run together", "acmeSECRETkey {}", hex32),
        ("slack webhook", "https://hooks.slack.com/services/{}", f"T{run(10)}/B{run(10)}/{run(24)}"),
        ("url", "postgres://evals:{}@db.example.com:5432/runs", password),
        ("url with no user", "redis://:{}@cache:6379/0", word),
        ("url with @ and /", "amqp://evals:{}@broker/jobs", f"{run(4)}x@{run(4)}/{run(4)}"),
        ("url with a token", "https://{}@git.example.com/evals.git", hex40),
        ("signed url", "https://example.com/a?X-Amz-Expires=60&X-Amz-Signature={}&x-id=Get", run(64, HEX)),
        ("shared access url", "https://example.com/a?sp=r&sig={}", f"{run(20)}%2B{run(22)}%3D"),
        ("query", "GET /v1/runs?limit=5&access_token={}&page=2", run(20, LOWER)),
        ("odbc", "Server=db;Uid=evals;Pwd={};Encrypt=yes", password),
        ("libpq", "host=db user=evals password={} sslmode=require", word),
        ("go dsn", "evals:{}@tcp(db:3306)/runs", password),
        ("bearer", "Authorization: Bearer {}", word),
        ("bearer in a dict", "{{'Authorization': 'Bearer {}', 'Accept': '*/*'}}", hex32),
        ("bare bearer", "sent Bearer {} upstream", hex32),
        ("basic", "Proxy-Authorization: Basic {}", base64.b64encode(f"evals:{word}".encode()).decode()),
        ("cookie", "Cookie: {}", f"theme=dark; sid={hex32}"),
        ("json", '{{"user": "evals", "password": "{}"}}', f"{word} and {word}"),
        ("json with a quote", '{{"clientSecret":"{}","n":1}}', f'{run(6)}\\"{run(6)}'),
        ("yaml", "db:\n  password: {}\n  port: 5432", word),
        ("annotated", 'api_key: str = "{}"', hex32),
        ("subscript", 'os.environ["SERVICE_TOKEN"] = "{}"', hex32),
        ("header pair", "[('x-api-key', '{}')]", hex32),
        ("xml", "<password>{}</password>", password),
        ("flag", "deploy --api-key {} --verbose", hex32),
        ("flag with =", "deploy --password={} --verbose", word),
        ("argument list", "Command '['deploy', '--password', '{}']' failed", word),
        ("curl", "curl -u evals:{} https://example.com", password),
        ("mysql", "mysql -h db -u evals -p{} runs", password),
        ("sql", "CREATE USER evals IDENTIFIED BY '{}';", word),
        ("prose", "My password is {}.", password),
        ("provider's error", "Incorrect API key provided: {}.", hex32),
        ("linux home", 'File "/home/{}/evals/run.py", line 3', word),
        ("mac home", "/Users/{}/Library/Caches", word),
        ("windows home", "C:\\Users\\{}\\AppData", f"t{word}"),
        ("ssn without dashes", "My SSN is {}.", str(run.randint(100_10_1000, 665_99_9999))),
        ("local phone", "Phone: {}", f"555 01{run(2, string.digits)}"),
    ]
    return [Planted(name, template.format(value), value) for name, template, value in rows]
