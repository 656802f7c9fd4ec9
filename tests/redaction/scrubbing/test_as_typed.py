"""Personal data as people type it into chats, forms and spreadsheets. « and » enclose what must be masked."""

# ruff: noqa: RUF001

import re

import pytest

from evalsinks.redaction.scrubbing.markers import MARKER

CARDS = """
    my card is «4539 1488 0343 6467», exp 04/29
    pls use «4539-1488-0343-6467» instead
    «4539  1488  0343  6467» was declined
    it reads «4539 - 1488 - 0343 - 6467»
    «4539/1488/0343/6467» exp 0429
    receipt_«4539_1488_0343_6467».pdf
    try «45391488 03436467» again
    try «4539 14880343 6467» again
    try card «4539 1488 0343 646 7» again
    «3782 822463 10005» is the corporate one
    «3782 8224 6310 005» is the corporate one
    the corporate Amex is «378 282 246 310 005»
    and «3056 9309 0259 04» for travel
    «4539\\n1488\\n0343\\n6467»
    card#«4539148803436467»
    visa«4539148803436467» expired
    CC«5425233430109903»
    Jo,«4539148803436467».0,2029
    {"billingCard": "«4539148803436468»"}
    {"card_no": «4539148803436468»}
    Kreditkarte: «4539 1488 0343 6468»
    mi tarjeta es «4539 1488 0343 6468»
    amex «3782 822463 10006» (typo?)
    charged «4539 1488 0343 6468» exp 04/29 cvv 123
    カード番号は«４５３９ １４８８ ０３４３ ６４６７»です
    卡号«6212345678901232»，请确认
    Hi, I was double charged on my Visa («4916 3385 0608 2832»), can you refund one?
    card number:«4916338506082832» exp:11/28 cvv:442
    the number on the front is «5555 5555 5555 4444».
    Use «6011-0009-9013-9424», it has more credit
    <td>«4916338506082832»</td><td>11/28</td>
    **Card:** «4916 3385 0608 2832»
    | Jo | «5555555555554444» | 11/28 |
    pan=«4916338506082832»&amt=10
    ok its «4916 3385 0608 2832» 11/28 442
    ok its «4916338506082832»/11/28/442
    «4916338506082832»|11|2028|442
    my debit «4916 3385 0608 283» (think I missed one)
    AMEX «3714-496353-98431» zip 94107
    Paid with MC «5555.5555.5555.4444»
    card is «4916, 3385, 0608, 2832»
    «4916\t3385\t0608\t2832»
    numéro de carte bancaire : «4916 3385 0608 2832»
    '«4916338506082832»
    acct no.«4916338506082832»
    id: «4916 3385 0608 2832»
    pasted «4539 \u200b1488 0343 6467» from a page
"""
SSNS = """
    it's «536-22-8714» thanks
    it's «536 22 8714» thanks
    it's «536.22.8714» thanks
    Bloggs, Jo, «536 - 22 - 8714», 1984
    SSN:«536228714»
    SSN«536228714»
    ssn«536-22-8714»
    SS# «536228714»
    S.S.N. «536228714»
    Soc. Sec. No. «536228714»
    my social is «536228714»
    tax ID «536228714»
    TIN: «536228714»
    «536228714» is my SSN
    «536228714» (social security)
    {"customerSSN": "«536228714»"}
    {"applicantSocialSecurityNumber": «536228714»}
    SSN (9 digits): «536228714»
    ssn «536/22/8714»
    ssn «53622 8714»
    w2_«536-22-8714».pdf
    «536−22−8714»
    My SSN is «219-09-9999», DOB 3/4/1981
    Social Security #: «219 09 9999»
    social: «219099999»
    ssn - «219099999»
    employee_ssn=«219099999»
    "ssn_number": "«219099999»"
    His social security number, «219099999», was on the form
    What is your SSN? It's «219099999»
    SSN/ITIN «912-70-1234»
    Taxpayer identification number «219099999»
    Jo Bloggs «219-09-9999» 03/04/1981
    Jo Bloggs «219 09 9999» 03/04/1981
    («219-09-9999»)
    SSN#«219-09-9999»
    número de seguro social «219099999»
    ssn is, um, «219 099 999»
"""
IBANS = """
    send it to «DE89 3704 0044 0532 0130 00» today
    send it to «de89 3704 0044 0532 0130 00» today
    send it to «De89370400440532013000» today
    send it to «DE 89 3704 0044 0532 0130 00» today
    send it to «DE89 37040044 0532013000» today
    send it to «DE89 370 400 440 532 013 000» today
    send it to «DE89  3704  0044  0532  0130  00» today
    send it to «DE89.3704.0044.0532.0130.00» today
    «GB29 NWBK 601613 31926819» BIC NWBKGB2L
    «GB29 NWBK 60-16-13 31926819»
    «gb29 nwbk 6016 1331 9268 19» is mine
    «FR14 20041 01005 0500013M026 06» merci
    «NL91 ABNA 0417 1643 00» t.n.v. J. de Vries
    «NL 91 ABNA 0417164300»
    «IT60 X 05428 11101 000000123456»
    «ES91 2100 0418 45 0200051332» gracias
    «CH93 0076 2011 6238 5295 7» 1200 CHF
    «NO93 8601 11 17947»
    «DE89 3704 0044\\n0532 0130 00»
    IBAN«DE89370400440532013000»
    mistyped as «DE89 3704 0044 0532 0130 01» twice
    mistyped as «GB29NWBK60161331926818» twice
    iban: «de89 3704 0044 0532 0130»
    {"payeeIban": "«DE8937040044053201300»"}
    Bitte an «AT61 1904 3002 3457 3201» überweisen.
    IBAN: «PL61 1090 1014 0000 0712 1981 2874», SWIFT WBKPPLPP
    iban «be68 5390 0754 7034»
    Account «IE29AIBK93115212345678».
    «PT50 0002 0123 1234 5678 9015 4»
    «PT50.0002.0123.12345678901.54»
    «SE45 5000 0000 0583 9825 7466» (SEB)
    «TR33 0006 1005 1978 6457 8413 26» nolu hesap
    «SA03 8000 0000 6080 1016 7519»
    «AE07 0331 2345 6789 0123 456»
    «MT84 MALT 0110 0001 2345 MTLC AST0 01S»
    «FR76-3000-6000-0112-3456-7890-189»
    «Nl91abna0417164300»
    «DK50-0040 0440 1162 43»
    IBAN-Nr.: «CH9300762011623852957»
    konto:«DE 89370400440532013000»
    «GB 29 NWBK 6016 1331 9268 19»
    «ES91-2100-0418-45-0200051332»
"""
EMAILS = """
    «jo@example.com»(Jo Bloggs)
    «JO.BLOGGS@EXAMPLE.COM»
    Jo <«jo+evals@mail.example.co.uk»>
    «jo@main.example.org»
    «jo@master.example.de»
    «jo@v2.example.com»
    «jo@dev.to»
    «jo@prod.example.eu»
    email: «jo@bloggs.plumbing»
    «jo＠example.com»まで
    reach me: «first.last-name@uni-example.de».
    mailto:«jo@example.com»?subject=hi
    «o'brien@example.ie»
    «jo_b99@163.com»
    «jo@example.com.au»;«al@example.io»
    [«jo@example.com»](mailto:«jo@example.com»)
    «jo\\_bloggs@example.com»
    «jo [at] example [dot] com»
    «jo(at)example.com»
    «jo@gmail.con»
    «jo@xn--bcher-kva.de»
"""
PHONES = """
    «(415) 555-2671»
    «415/555-2671»
    «415-5552671» after six
    «+44 (0)20 7946 0958»
    «0044 20 7946 0958»
    «06 12 34 56 78»
    «030/12345678»
    {"customerPhone": "«4155552671»"}
    Tel.«4155552671»
    ph: «4155552671»
    my cell is «4155552671»
    call me on «800-900-1000»
    Telefon: «15123456789»
    電話は«０９０－１２３４－５６７８»です
    my number is «4155552671»
    text «415.555.2671» pls
    «+91 98765 43210»
    «+49 (30) 1234-5678»
    WhatsApp: «+55 11 91234-5678»
    «07700 900123» is my mobile
    «07911123456» is my mobile
    «1 (800) 555-0199»
    «(415)555-2671»
    «+1-415-555-2671» ext
    reach him at «4155552671»
    手机号«13812345678»
"""
OTHERS = """
    passport no. «X12345678», issued 2019
    my National Insurance number is «QQ 12 34 56 C»
    NHS number: «943 476 5919»
    scans/passport_«533380006»
    {"novaSenha": "«ameixa»"}
    CPF«123.456.789-09»
    CPF «123.456.789-09»
    driver's license «D1234567»
    身份证号«11010519491231002X»
    Passwort: «sommer2027» bitte ändern
    mot de passe : «été2027x»
    {"senha": "«ameixa»"}
    密码：«884213»
"""
LOOKALIKES = """
    passport expires 2031-04-05, and the NHS spent 1500000
    Passwort: bitte eingeben
    each card is worth 100 200 300 400 500
    4539148803436467.0 byte
    batch sizes 100-250-1000
    hidden layers 256-512-1024
    judge@prod.eu judge@staging.us agent@canary.global
    x@w.to(device) q@k.mean(dim)
    scores 120 45 3000 81 and 7 120 45 3000
    she has 536 - 22 - 1000 = -486
    so 950 - 50 - 1200 is negative
    years 2019 2020 2021 2022 and 2021-2022-2023-2024
    4096 2048 1024 5120
    4500 - 1200 - 1300 - 1006 = 994
    social media had 123456789 views
    a tin costs 123456789 and discard 4539148803436468
    the cell has 1234567 mitochondria, ph 7.4
    in 2024 10 of 12 2025 runs passed at 12 3456 7890 1234 5678 90
    GPU rank 0 is 12 1024 2048 4096 8192 16384 32768
    ReportCard id=4539148803436468
    smartPhone sales 2019-2024
    The answer is 123 45 6780 + 1
    steps 100 200 4000
    lr schedule 500-1000-2000
    [1024, 2048, 4096, 8192]
    a 4096/2048/1024/5120 split
    ISBN 978-0-306-40615-7
    order 112-1234567-1234567
    CVE-2024-12345 and RFC 9110
    build 2024.10.1234
    range 200-3000000
    shard 001/00000128
    What is 648 - 49 - 9703?
    So, 648 - 49 - 9703 is negative
    version 118.19.6269 of chrome/118.19.6269
    nhs-triage-240115 passport_renewal_000123 passport-2024-001 nhs111-000123 dni-000123
    doc_989-2518735 step-250-5000123 q/826-7796703
    wmt-pl19-newstest2023-017075-seed-44
    BE15B413-0844-BAD2-03B3-B7FC5B857035
    cc371485-5976-7801-faa7-518aab12eaeb
    mobile 41555526-7104-4bad-a3b3-b7fc5b857035
    passport 41555526-7104-4bad-a3b3-b7fc5b857035
    2024011512304512-exp-3 model_card_20240115123456 CC-MAIN-20240115123456-00001
    resenha: 2024
"""


def lines(*groups):
    return [line.strip().replace("\\n", "\n") for group in groups for line in group.strip().splitlines()]


@pytest.mark.parametrize("group", ["CARDS", "SSNS", "IBANS", "EMAILS", "PHONES", "OTHERS", "LOOKALIKES"])
def test_just_the_value_is_masked(scrubber, group):
    marked = lines(globals()[group])
    scrubbed = [re.sub(MARKER, "MASKED", scrubber.scrub(re.sub("[«»]", "", line))) for line in marked]
    assert scrubbed == [re.sub("«[^»]*»", "MASKED", line) for line in marked]
