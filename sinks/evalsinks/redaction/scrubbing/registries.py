"""Facts from public registries: top-level domains, IBAN lengths and card issuers' ranges."""

import re

from evalsinks.redaction.scrubbing.names import word_set

# Every country's, and the generic ones that commonly carry mail.
TOP_LEVEL_DOMAINS = word_set("""
    ac ad ae af ag ai al am ao aq ar as at au aw ax az ba bb bd be bf bg bh bi bj bm bn bo br bs bt bw by bz ca cc cd cf
    cg ch ci ck cl cm cn co cr cu cv cw cx cy cz de dj dk dm do dz ec ee eg er es et eu fi fj fk fm fo fr ga gd ge gf gg
    gh gi gl gm gn gp gq gr gs gt gu gw gy hk hm hn hr ht hu id ie il im in io iq ir is it je jm jo jp ke kg kh ki km kn
    kp kr kw ky kz la lb lc li lk lr ls lt lu lv ly ma mc md me mg mh mk ml mm mn mo mp mq mr ms mt mu mv mw mx my mz na
    nc ne nf ng ni nl no np nr nu nz om pa pe pf pg ph pk pl pm pn pr ps pt pw py qa re ro rs ru rw sa sb sc sd se sg sh
    si sk sl sm sn so sr ss st su sv sx sy sz tc td tf tg th tj tk tl tm tn to tr tt tv tw tz ua ug uk us uy uz va vc ve
    vg vi vn vu wf ws ye yt za zm zw
    com org net edu gov mil int info biz name pro mobi aero coop museum jobs travel asia cat tel post
    academy agency app art bank berlin bio blog business cafe capital care center church city cloud club college
    community company consulting design dev digital education email energy engineering expert family finance
    foundation fun games global gmbh group guru health host icu inc institute law legal life link live llc london ltd
    management marketing media network news ninja nyc one online page paris partners photography rocks school science
    services shop site social software solutions space store studio support swiss systems team tech technology today
    tokyo top university ventures vip website wiki work works world xyz zone
    example test invalid local internal corp lan
""")

IBAN_LENGTHS = {
    country: length
    for length, countries in {
        15: "NO",
        16: "BE",
        18: "DK FI FK FO GL NL SD",
        19: "MK SI",
        20: "AT BA EE KZ LT LU MN XK",
        21: "CH HR LI LV",
        22: "BG BH CR DE GB GE IE ME RS VA",
        23: "AE GI IL IQ OM SO TL",
        24: "AD CZ ES MD PK RO SA SE SK TN VG",
        25: "LY PT ST",
        26: "IS TR",
        27: "BI DJ FR GR IT MC MR SM",
        28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
        29: "BR EG PS QA UA",
        30: "JO KW MU YE",
        31: "MT SC",
        32: "LC",
        33: "RU",
    }.items()
    for country in countries.split()
}

CARD_NUMBER = re.compile(
    r"""
      4\d{15}                                   # Visa
    | (?:5[0-8]|2[2-7])\d{14}                   # Mastercard, Maestro, Mir
    | 3[47]\d{13}                               # American Express
    | 3[0689]\d{12}(?:\d\d)?                    # Diners Club
    | 35\d{14} | (?:2131|1800)\d{11}            # JCB
    | 6\d{15}                                   # Discover, UnionPay, RuPay
    """,
    re.VERBOSE,
)
# Lengths that are seldom issued, and that ids often have.
RARE_CARD_NUMBER = re.compile(r"4\d{12}|(?:4\d|35|6\d)\d{17}")
