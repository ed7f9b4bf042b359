"""Word lists of the lexical verifier, in lower case and without accents."""

from engine.core.text import to_word_set


def _build_variant_index(groups: str) -> dict[str, str]:
    """Map each word of `groups` to the first word of its line."""
    return {word: line.split()[0] for line in groups.splitlines() for word in line.split()}


# Languages without stop words here are compared on all their words.
STOP_WORDS = to_word_set("""
    a an the this that these those it its they them their theirs he him his she her hers we us our
    ours you your yours itself themselves himself herself there here who whom whose which what
    when where why how is are was were be been being am has have had having do does did doing
    will would shall should can could may might must s t d m re ve ll ca wo
    of in on at to for from by with as into onto about around through during per via up out off
    within upon between among and or but so if then than because since while although though
    however also too very just quite such some any each both either other another one ones
    etc well yes yeah yea yep oh ah ok okay sure actually indeed please currently approximately
    der das den dem des ein eine einen einem einer eines und oder aber ist sind wird werden wurde
    hat haben von vom zu zum zur im mit auf fur bei aus es sie er wir ihr ihre sich dass die
    le la les un une du de et ou mais est sont ont au aux en dans sur pour par avec il elle ils
    nous vous votre vos ce cette ces que qui se l qu ne
    el los las una del al y o pero con por para su sus lo um uma os da em na e di che gli
    het een van op te zijn и в во на с со к по из у о за от для что это он она они а но
""")

NEGATIONS = to_word_set("""
    not no never none nobody nothing neither nor cannot without non nt
    dont doesnt didnt isnt arent wasnt werent cant wont hasnt havent
    nicht kein keine keinen keinem keiner nie niemals ohne pas jamais aucun aucune sans
    nunca ningun ninguna nao sem senza niet geen nooit inte ikke не нет никогда без नहीं لا ليس
""")

CONJUNCTIONS = to_word_set("""
    and but while whereas although though because which so however unless if
    und aber et mais y pero и а но
""")

FIRST_PERSON = to_word_set("i me my mine myself")

# A sentence states no fact if it has one of these and only CONVERSATIONAL_WORDS.
COURTESY_WORDS = to_word_set("""
    hi hello hey dear thanks thank welcome sorry apologies apologize apologise glad happy pleasure
    help helps helped helpful assist hope great good nice wonderful excellent amazing awesome
    fantastic perfect interesting cool wow lol haha question questions ask understand see
    certainly absolutely course definitely exactly right correct really problem worries goodbye bye
    regards sincerely cheers luck enjoy let hesitate answer details summary overview following
    steps points note
    hallo danke gerne bitte bonjour merci hola gracias ciao grazie ola obrigado obrigada
    спасибо привет здравствуите пожалуиста 谢谢 你好 您好
""")
CONVERSATIONAL_WORDS = COURTESY_WORDS | to_word_set("""
    inconvenience confusion trouble hear assistance hopefully asking reach reaching contacting
    patience understanding day morning afternoon evening best kind know feel free anything else
    further more need needed much again today information key vielen dank beaucoup muchas
""")

# Words that a paraphrase adds or drops freely. Their weight is 1/3.
LOW_WEIGHT_WORDS = to_word_set("""
    get gets got make makes made take takes use uses used using go goes come comes give gives
    like know known call calls called say says said include includes including consider
    considered lot lots
    many several various different certain thing things way kind type people still now back really
    often usually typically generally mainly mostly simply originally basically sometimes
    able available offer offers provide provides receive need due located based
""")

# One synonym group per line. The first word is the canonical form.
SYNONYMS = _build_variant_index("""
    large big huge
    largest biggest
    begin began begun start started starts
    buy bought purchase purchased
    sell sold sale sales
    cost costs price priced prices
    picture pictures photo photos image images
    writer author
    write wrote written
    allowed permitted
    tv television
    film films movie movies
    worldwide world globally
    die died death
    pay paid payment payments
    build built
    child children
    send sent
    win won
    go goes went
    say said
    make made
    take took taken
    give gave given
""")

_SMALL_NUMBERS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBERS = {word: value for value, word in enumerate(_SMALL_NUMBERS.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
ORDINALS = {"second": "2", "third": "3", "fourth": "4", "fifth": "5", "sixth": "6", "tenth": "10"}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

# One unit per line. The first spelling is the canonical form.
UNITS = _build_variant_index("""
    seconds second sec
    minute minutes min mins
    hour hours hr hrs h
    day days
    week weeks
    month months
    year years yr yrs
    am
    pm
    percent %
    dollar dollars usd $
    euro euros eur €
    pound pounds gbp £ lb lbs
    mg milligram milligrams
    g gram grams
    kg kilogram kilograms
    ml milliliters millilitres
    mm millimeters millimetres
    cm centimeters centimetres
    m meter meters metre metres
    km kilometers kilometres
    mile miles
    foot feet ft
    mb megabytes
    gb gigabytes
    tb terabytes
""")

ANTONYMS = [
    pair.split("/")
    for pair in to_word_set("""
        before/after above/below over/under more/less more/fewer most/least higher/lower high/low
        highest/lowest increase/decrease increase/reduce rise/fall rose/fell minimum/maximum
        first/last largest/smallest larger/smaller longer/shorter faster/slower earlier/later
        open/closed include/exclude enable/disable allowed/prohibited allowed/forbidden
        accept/reject approved/denied approved/rejected required/optional won/lost true/false
        north/south east/west positive/negative safe/unsafe legal/illegal valid/invalid
        possible/impossible eligible/ineligible compatible/incompatible profit/loss
    """)
]
