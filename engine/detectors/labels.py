"""Classifies a number by the words around it or by its table column.

Digits alone do not distinguish a card number from an order number.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain
from typing import Literal

from engine.core.text import to_word_set
from engine.detectors.digits import Regions

_TABLE = re.compile(r"\n *+\|([^\n]*+)\n *+\|[ :]*+-[-:| \r]*+(?=\n)(?:\n *\|[^\n]*)+")
_CELL_START = re.compile(r"\|[ *`]*\Z")
# Limits the scan of each row, which keeps the total time linear.
_MAX_ROW_CHARS = 2000
NumberLabel = Literal["card", "ssn", "phone", "quantity", "other"]
_NUMBER_WORDS = to_word_set("""
    number numbers no nr num code # n numéro número 号 号码 编号 號 號碼 編號 番号 ナンバー 번호
""")
_COPULAS = to_word_set("is was are were be : ist est es é è lautet 是 为 為 は が 는 은 هو")
_PREPOSITIONS = {"for", "on", "of", "in", "from", "with", "to"}
# Cards that are not payment cards, or whose numbers are not secret.
_NON_PAYMENT_CARDS = {"gift", "loyalty", "library", "sim", "membership", "rewards", "id"}
_LIST_SEPARATOR = re.compile(r"""[\s,;*•"'`-]*(?:(?:and|or|\d{1,3}[.)])\s[\s*`]*)?""")
_TRAILING_LABEL = re.compile(r"\W{1,3}(?:is|was) (?:\w{1,20} ){1,3}?(?:card|number|(?i:id|ssn))\b")
# As in "…是我的手机号" and "…までお電話ください".
_TRAILING_CJK_LABEL = re.compile(r" ?(?:是|为|為|が|は|まで|に|へ|으?로|은|는)(?: ?[^\W\d]){1,11}")
_LONG_WINDOW_CHARS = 72
_SHORT_WINDOW_CHARS = 24


_KEYWORDS_BY_LABEL: dict[NumberLabel, str] = {
    "card": """card cards cardnumber creditcard cc ccn pan visa mastercard amex discover maestro
        jcb diners unionpay debit kreditkarte kartennummer karte carte tarjeta carta cartão
        银行卡 銀行卡 信用卡 借记卡 储蓄卡 クレジットカード 신용카드""",
    "ssn": """ssn ssns ss social taxpayer tin sociale sozialversicherungsnummer
        社会安全 社會安全 社会保障 社會保障 社安 社保 ソーシャルセキュリティ 사회보장""",
    "phone": """phone phones telephone tel mobile cell cellphone fax whatsapp hotline helpline
        landline call dial sms telefon telefonnummer telefono teléfono telefone téléphone
        телефон телефона телефону тел هاتف الهاتف rufnummer handynummer telefoonnummer celular
        móvil llame llamar appelez chiama chiami звоните позвоните
        电话 手机 座机 传真 热线 拨打 致电 回电 来电 打给 请打 联系
        電話 手機 傳真 熱線 撥打 致電
        聯絡 聯繫 携帯 連絡先 連絡 問い合わせ 問合せ おかけ ファックス
        窓口 전화 연락처 휴대폰 핸드폰 팩스""",
    "quantity": "sum total result answer equals factorial prime population distance count",
    "other": """order orders tracking invoice invoices reference references ref confirmation
        booking reservation ticket transaction transactions txn receipt shipment parcel package
        waybill serial sku part model item product isbn issn ean upc gtin barcode imei iccid iban
        routing case claim policy po rma voucher coupon licence license patent docket lot batch
        id ids uuid hash checksum seed nonce version build timestamp epoch time date zip postcode
        track scores years prices sequence
        bestellnummer rechnungsnummer sendungsnummer pedido factura commande facture ordine
        заказ заказа отправления طلب الطلب طلبك
        订单 訂單 单号 單號 快递 流水 注文 追跡 주문 송장""",
}
_LABELS_BY_KEYWORD = {
    word: label for label, words in _KEYWORDS_BY_LABEL.items() for word in words.split()
}
_FILLERS = (
    _NUMBER_WORDS
    | _COPULAS
    | to_word_set("s will now security used saved stored al le 方式 我们 我們 客服 我 给 給 至 先")
)
_INCONCLUSIVE_WORDS = _FILLERS | {",", "card", "id"}

# Chinese, Japanese and Korean join their words, so known keywords are matched explicitly.
_CJK_KEYWORDS = sorted(
    (w for w in (*_LABELS_BY_KEYWORD, *_FILLERS) if w >= "\u3000"), key=len, reverse=True
)
_WORD = re.compile(
    r"(?![ \"|])(?:[A-Z]?[a-zß-ÿ]+|[A-Z]+(?![a-z])|\d[\da-f]*|[:#,;!]|\.(?=\s+[A-Z])"
    rf"|(?![\0-\u036f])(?:[\u0370-\u065f]+|{'|'.join(_CJK_KEYWORDS)}|[\w，；。]))"
)


def _find_label_before(text: str, start: int) -> NumberLabel | None:
    # The short window is usually sufficient. Its first word may be truncated.
    words = _WORD.findall(text, start - _SHORT_WINDOW_CHARS, start)
    if len(words) > 1 and (last_word := words[-1].lower()) not in _INCONCLUSIVE_WORDS:
        return _LABELS_BY_KEYWORD.get(last_word)
    label, earliest_index = _parse_label(words)
    return (
        label
        if earliest_index > 0
        else _parse_label(_WORD.findall(text, start - _LONG_WINDOW_CHARS, start))[0]
    )


def _parse_label(raw_words: list[str]) -> tuple[NumberLabel | None, int]:
    """Return the label that `raw_words` end in, and the index of the earliest word used."""
    words = list(map(str.lower, raw_words))
    if words[-1:] == [","]:  # "Your order, 4111..., has shipped"
        if words[-3:-2] != ["your"]:
            return None, len(words) - 3
        words.pop()
    label, keyword_index = _find_last_keyword(words, len(words))
    if _COPULAS.isdisjoint(words[keyword_index + 1 :]) or (
        label and _is_explicit_label(words, keyword_index)
    ):
        return label, keyword_index - 1
    # In "the card for your order is", the keyword precedes the preposition.
    for index in range(keyword_index - 1, max(keyword_index - 7, -1), -1):
        if not words[index][0].isalpha():
            return label, index
        if words[index] in _PREPOSITIONS:
            head, head_index = _find_last_keyword(words, index)
            if head and _is_explicit_label(words, head_index):
                return head, head_index - 1
            if label in (None, "quantity", "other"):
                label = head
    return label, 0


def find_label_after(text: str, end: int) -> NumberLabel | None:
    """Return a label that follows the number, as in "4111... is your order number"."""
    if match := _TRAILING_LABEL.match(text, end):
        return _find_label_before(match[0], len(match[0]))
    if match := _TRAILING_CJK_LABEL.match(text, end):
        return next(filter(None, map(_LABELS_BY_KEYWORD.get, _WORD.findall(match[0]))), None)
    return None


def _is_explicit_label(words: list[str], index: int) -> bool:
    """Match "order number". "Order" alone may only be the topic of the sentence."""
    return words[index] == "id" or not _NUMBER_WORDS.isdisjoint(words[index + 1 : index + 2])


def _find_last_keyword(words: list[str], end: int) -> tuple[NumberLabel | None, int]:
    index = end - 1
    while index >= 0 and words[index] in _FILLERS:
        index -= 1
    if index < 0:
        return None, index
    word, previous = words[index], words[index - 1] if index else ""
    if word == "card" and previous in _NON_PAYMENT_CARDS:
        return None, index
    if word == "id" and previous in ("tax", "taxpayer", "national"):
        return "ssn", index
    return _LABELS_BY_KEYWORD.get(word), index


class _MarkdownTables:
    def __init__(self, text: str) -> None:
        self._text = "\n" + text
        matches = list(_TABLE.finditer(self._text))
        self._starts = [table.end(1) for table in matches]
        self._tables = [(table.end(), table[1].split("|")) for table in matches]

    def get_heading(self, offset: int) -> str | None:
        """Return the column heading of the cell that starts at `offset`, or None."""
        text, position = self._text, offset + 1
        if not (index := bisect_left(self._starts, position)):
            return None
        end, headings = self._tables[index - 1]
        if position > end or not _CELL_START.search(text, max(0, position - 40), position):
            return None
        row_start = text.rfind("\n", max(0, position - _MAX_ROW_CHARS), position)
        column = text.count("|", row_start, position) - 1 if row_start >= 0 else len(headings)
        return headings[column] if column < len(headings) else None


@lru_cache(maxsize=64)
def _get_heading_label(heading: str) -> NumberLabel | None:
    return _find_label_before(heading, len(heading))


class NumberCandidates:
    """Iterates over a pattern's matches.

    In a list of numbers of equal length, all have the label of the first.
    """

    def __init__(self, pattern: re.Pattern[str], text: str, regions: Regions) -> None:
        self._matches = chain.from_iterable(pattern.finditer(text, *span) for span in regions)
        self._text, self._has_pipes = text, "|" in text
        self._list_start = 0
        self._current_text = ""
        self._cached_label: tuple[int, NumberLabel | None] = (-1, None)

    def __iter__(self) -> Iterator[re.Match[str]]:
        last_end = last_length = 0
        for match in self._matches:
            start, end = match.span()
            if not (
                end - start == last_length
                and start - last_end < 16
                and _LIST_SEPARATOR.fullmatch(self._text, last_end, start)
            ):
                self._list_start = start
            last_end, last_length, self._current_text = end, end - start, match[0]
            yield match

    def get_label(self) -> NumberLabel | None:
        """Return the label of the current match. Computed lazily, as most matches need none."""
        if self._cached_label[0] != self._list_start:
            self._cached_label = (
                self._list_start,
                self._get_column_label() or _find_label_before(self._text, self._list_start),
            )
        label = self._cached_label[1]
        # A quantity label ("The answer is") does not override a card or SSN layout.
        return None if label == "quantity" and not self._current_text.isdecimal() else label

    def _get_column_label(self) -> NumberLabel | None:
        if not self._has_pipes:
            return None
        heading = self._tables.get_heading(self._list_start)
        label = _get_heading_label(heading) if heading else None
        # A generic heading such as "ID" does not override the layout either.
        return (
            None if label in ("other", "quantity") and not self._current_text.isdecimal() else label
        )

    @cached_property
    def _tables(self) -> _MarkdownTables:
        return _MarkdownTables(self._text)
