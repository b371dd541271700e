"""The currencies and units that mark a cell as an amount, rather than a code or a word."""

import re

_SIGNS = "$€£¥￥₹₩₽₺₪₫₱฿₦₴¢"
_CODES = """
    AED ARS AUD BDT BGN BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR ISK JPY
    KES KRW MXN MYR NGN NOK NZD PHP PKR PLN QAR RMB RON RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR
"""
_NAMES = """
    US$ A$ AU$ C$ CA$ HK$ MX$ NZ$ R$ S$ Fr Fr. Ft kr kr. Kč lei RM Rp Rs Rs. zł 円 元 원
    \u0440\u0443\u0431 \u0440\u0443\u0431.
"""
_CURRENCIES = frozenset([*_SIGNS, *_CODES.split(), *_NAMES.split()])

# In these, the case of a letter can tell milli from mega.
_SYMBOLS = """
    % ‰ ° °C °F ºC ºF ℃ ℉ K k M bn g mg µg μg ug mcg t m mm µm μm nm m² m³ cm² cm³
    km² ft² ha l L s ms µs μs ns h Hz kHz MHz GHz V mV kV mA mAh Ah W mW kW MW Wh kWh MWh J kJ N kN
    Nm Pa hPa kPa MPa dB kB KB MB GB TB KiB MiB GiB Mbps m/s g/l g/L g/km U/L IU
"""
_ANY_CASE = """
    kg cm km mi in ft yd lb oz ml cl dl cc gal mph kph km/h kmpl mpg rpm bpm hp bhp psi bar mbar
    kcal cal ppm ppb mmhg mg/dl g/dl mg/l mmol/l µmol/l ng/ml kg/m² µg/m³ sqft sqm px pcs
"""
# These may take a plural s.
_COUNTED = "gram tonne mile meter metre liter litre acre euro dollar lb kg km"
PERIODS = ("sec", "second", "min", "minute", "hr", "hour", "day", "week", "month", "yr", "year")

_PLURAL = frozenset([*_COUNTED.split(), *PERIODS])
_CASELESS = _PLURAL | {*_ANY_CASE.split(), "sq ft", "fl oz"}
_MEASURES = _CASELESS | set(_SYMBOLS.split())


def canonical_unit(unit: str) -> str:
    """One spelling for kg, Kg and kgs."""
    unit = unit.replace("m2", "m²").replace("m3", "m³")
    lower = unit.lower().removesuffix(".")
    if lower.removesuffix("s") in _PLURAL:
        return lower.removesuffix("s")
    return lower if lower in _CASELESS else unit


def is_currency(unit: str) -> bool:
    return unit in _CURRENCIES


def is_known(before: str, after: str) -> bool:
    """Whether a number with these texts on its two sides is an amount."""
    known_after = not after or is_currency(after) or canonical_unit(after) in _MEASURES
    return known_after and (not before or is_currency(before))


# Match every text that `is_known` accepts before and after a number, and some others.
BEFORE = "|".join(map(re.escape, sorted(_CURRENCIES)))
AFTER = "(?i:(?:{})s?[.]?|[a-z/\xb5]*m[23])".format(
    "|".join(map(re.escape, sorted(_CURRENCIES | _MEASURES)))
)
