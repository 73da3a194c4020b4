"""The terms that distinguish lesions from anatomy in names and codes, in several languages.

Patterns match the output of `normalise_name`: lower case, no accents, words and numbers apart.
"""

import re
import unicodedata


def normalise_name(name: str) -> str:
    """Return `name` as lower-case words: "GTVp_LungeRe2" gives "gtvp lunge re 2"."""
    name = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name[:200]))
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", unicodedata.normalize("NFC", name))
    return " ".join(re.findall(r"[^\W\d_]+|\d+|[-+]", name.casefold()))


def _compile(words: str, substrings: str = "") -> re.Pattern[str]:
    """Match any of `words` whole, or any of `substrings` anywhere. `~` stands for a space."""
    patterns = [rf"\b(?:{'|'.join(words.split())})\b"] * bool(words) + substrings.split()
    return re.compile("|".join(patterns).replace("~", " "))


GROSS_TUMOUR = _compile("btv mtv", "gtv")
LESION = _compile(
    r"""tu (?<=\w~)ca met mets metas? mass masse[sn]? massa masa npl herde? foc(us|i|o|al) nod
    ggo ggn spn hcc nsclc sclc rcc gist fnh cyst[es]? quiste cisti n?tl~\d+ recist avid btv mtv
    primar(y|io)?(?!~bronch) primitif cancer\w* opacit\w+ consolidation polyps? lap guz\w*""",
    r"""gtv tumou?r tumeur lesi[oa] la?esion laesie leziun nodul noduul metast metastaz neoplas
    [ck]ar[czs]ino[mi] sar[ck]om l[yi]m[pf]h?om melanom adenom angiom blastom gliom meningeom
    granulom hamartom lipom thymom mesotheliom schwannom neurinom myom(?!et) malignan
    rundherd raumforderung (?<!lymph)knoten (leber|lungen)herd zyste abs[cz]ess re[cz]idiv
    recurren aden(opat|omeg) \bhot~?spot опухол метастаз очаг 肿瘤 腫瘍 结节 結節 病灶 病変 転移
    종양 결절""",
)
# A reader's finding with one of these is no anatomy, whatever organ it names.
DISEASE = _compile(
    r"""\w{3,}(osis|itis|omas?) (?<!oral~)(?<!nasal~)cavit(y|ies) scar(s|ring)? plaques? stones?
    disease calcul(us|i)""",
    "infar[ck]t infiltrat infe[ck]t inflamm malformation [ck]al[cz]ifi cavita sarcoid "
    "ha?emorrhag ha?ematom bleed",
)
NODE = _compile(r"ln lk(?=~) lnn (?<![sa][av]~)nodes? lymph\w* ganglio\w* linfonod\w+ adp")
# A single node has no other words in its name. With others it is a region treated as a whole.
SINGLE_NODE = _compile(
    r"""ln lk node lymph(node|knoten)? ganglion? linfonodo adp \d+ [lrn] lt rt li re left right
    pos positive involved enlarged suspicious path\w* pet target \w*carin\w+ station"""
)

# These outweigh a word for a lesion: "PTV_Tumor" is a margin.
TREATMENT_VOLUME = _compile(r"bed lit lecho", r"[pci]tv igtv tumorbett")
# So do these in a structure's name, but not in a reader's words: "nodule with smooth margins".
DERIVED = _compile(
    r"""rings?(?!(~-)?~enhanc) shell prv opti? avoid\w* help\w* hilf\w* aux dummy tuning margins?
    marge saum exp expan(d|ded|sion) (?<!oral~)(?<!nasal~)cavity marker\w* fiducials? clips? wire
    override cropp?(ed)? peritumou?ral""",
    r"isodos iso[cz]ent ^z+\b ^z+gtv",
)
EQUIPMENT = _compile(
    r"""iso dose dosis \d+~c?gy bolus couch\w* table tisch rails? board artifacts? artefa[ck]t\w*
    ref reference background bkg blood~pool"""
)
EXPANSION = re.compile(r"(?<!\d )\+ \d|\+ [\d ]+[cm]m\b|\bplus\b")  # but "GTV 1+2" is two tumours
DISTANCE = re.compile(r"\b\d+ [cm]m\b")
NEGATION = re.compile(
    r"(minus|sub|ohne|\b(not?|non|without|wo|w o|ex|excl\w*|sans|sin|senza))( -)? ?$"
)
PLACEHOLDER = _compile(
    r"""segment(ation)?s? seg roi voi label mask region structure tissue object contour new
    untitled unnamed unknown unspecified other default finding target area volume of interest
    \d+"""
)
GENERIC_FINDING = _compile(
    r"""((non~-~)?target~|new~|measurable~)?lesion abnormal\w*(~structure)?
    morphologically~\w+~structure (radiologic~|imaging~|clinical~)?finding"""
)

# In order: the first that matches wins, so "adrenal" is no kidney and a hilar node no lung.
SITES = {
    "lymph node": NODE,
    "adrenal": _compile("", "adrenal suprarenal nebenniere surrenal surren bijnier"),
    "pleura": _compile("", r"(?<!sub~)(?<!sub~-~)\bpleur"),
    "lung": _compile(
        r"lungs? rul rml rll lul lll lingula\w* (upper|middle|lower)~lobe longen",
        r"lunge pulmo(?!nary~(art|vein|trunk)) poumon polmon pulmao (ober|mittel|unter)lappen 肺",
    ),
    "liver": _compile(
        "liver foie lever couinaud caudate~lobe hcc", "hepat leber higado fegato figado 肝"
    ),
    "kidney": _compile(r"kidneys? renal\w* reins? ren[ei] rinon\w* nier", "niere"),
    "pancreas": _compile("", "pan[ck]rea"),
    "spleen": _compile(r"spleen splen\w+ milz\w* rate bazo milza"),
    "gallbladder": _compile("", "gall~?bladder gallenblase"),
    "thyroid": _compile("", "th?[yi]roid schilddru"),
    "breast": _compile(r"breasts? mamma\w* seins? mama"),
    "mediastinum": _compile(r"thym(us|ic)", "mediastin"),
    "oesophagus": _compile("", "o?esopha[g] osophag esofag"),
    "stomach": _compile(r"stomach gastric magen\w* estomac estomago stomaco"),
    "bowel": _compile(
        r"colon\w* rect(um|al|o) rektum\w* sigm\w+ ca?ecum ileum",
        "bowel intestin duoden jejun darm",
    ),
    "bladder": _compile("bladder vessie vejiga vescica", "blase"),
    "prostate": _compile("", "prostat"),
    "uterus": _compile(r"uter\w+ cervix endometri\w+"),
    "ovary": _compile(r"ovar\w+ ovaires? adnex\w*"),
    "peritoneum": _compile(r"periton\w+ oment\w+ mesenter(y|ium)"),
    "brain": _compile(r"brain\w* cerebr\w+ cerebell\w+ cerveau", "hirn"),
    "head and neck": _compile("neck hals tongue", "laryn pharyn parot tonsil submandib"),
    "bone": _compile(
        r"""bones? osseous ribs? rippen? spine sternum sacrum femur\w* humerus scapula clavic\w+
        ilium skull mandib\w+ hip skelet\w+""",
        "vertebra knochen wirbel",
    ),
}
# Things that people measure and outline, but that a lesion is not named after.
CIRCULATION = _compile(
    r"heart herz coeur corazon cuore veins? vena cava ivc svc atri(um|al)",
    "aort arter vessel ventri[ck]l ventrikel myo[ck]ard",
)
OTHER_ANATOMY = _compile(
    r"""body external outer outline skin haut patient korper\w* aussen\w* corps cuerpo cord myelon
    medul+a moelle canal carina airways? air fat muscles? psoas diaphragm chest~?wall eyes? lens\w*
    nerves? chiasm\w* cochlea\w* plexus discs? normal organs? oars? device implant stent catheter
    tube effusion ascites o?edema emphysema pneumothorax""",
    r"trachea bronch(us|i\b|ial) peri[ck]ard ruckenmark spinal",
)
# In a caption that names an organ or a LOCATION, these only say where in it the mark lies.
ORGAN_PART = _compile(
    r"""body corps cuerpo korper outer external aussen\w* medul+a margins? chest~?wall
    (?<=anal~)canal fat(?=(~-)?~contain)"""
)
LOCATION = _compile(r"([ctl]|th)~\d\d? chest~?wall anal~canal")
# Normal structures that segmentation models label. Only a segment's name is matched to these.
ATLAS_STRUCTURES = _compile(
    r"""head face eyeballs? palate hyoid arch process trunk tract cusps? annulus junction
    bifurcation compartment lobe nucleus cortex capsule sulcus thalamus septum space cavity
    sinus(es)? teeth tooth bridge crown fdi pul patella tibia fibula ulna radius (meta)?tarsals?
    (meta)?carpals? phalanges deltoid rectus erector oblique teres temporalis platysma""",
    r"""cartilag jawbone glute(us|al) autochthon psoas levator masseter pterygoid digastric
    sternocleido trapezius scalen thyrohyoid quadriceps quadratus sartorius spinatus subscapularis
    brachi pectoralis serratus latissimus""",
)
# Names that a model gives to whatever it looks for.
MODEL_OUTPUT = _compile(
    r"pred(iction)?s? output result foreground class auto(matic)? ai candidates?",
    "suspic suspect abnormal anomal detect patholog",
)
PROXIMITY = _compile(
    "near at by adjacent abutting next behind para peri sub", r"\b(para|retro|juxta)"
)


def identify_site(*names: str) -> str:
    """Return the organ in the first of `names` that has one, or ""."""
    for name in map(normalise_name, names):
        for site, pattern in SITES.items():
            if pattern.search(name):
                return site
    return ""
