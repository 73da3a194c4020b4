"""The transfer syntaxes that the node can decode. It accepts no other."""

from pydicom import uid

from retrieval.errors import InputError

DEFLATED_IMAGE_FRAMES = uid.UID("1.2.840.10008.1.2.8.1")  # newer than pydicom's dictionary

NATIVE_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
)
LOSSLESS_SYNTAXES = (
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.RLELossless,
)
LOSSY_SYNTAXES = (  # the last three also allow lossless codestreams
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEGLSNearLossless,
    uid.JPEG2000,
    uid.HTJ2K,
)
ENCAPSULATED_SYNTAXES = frozenset({*LOSSLESS_SYNTAXES, *LOSSY_SYNTAXES, DEFLATED_IMAGE_FRAMES})


class UnsupportedSyntaxError(InputError):
    """The object is encoded in a transfer syntax that the node cannot decode."""


def check_decodable_syntax(syntax: str) -> None:
    """Raise UnsupportedSyntaxError unless the node can decode this Transfer Syntax UID."""
    if syntax not in ENCAPSULATED_SYNTAXES and syntax not in NATIVE_SYNTAXES:
        # The value comes from the file and reaches the log, so only a well-formed UID is quoted.
        name = syntax if len(syntax) <= 64 and uid.RE_VALID_UID.match(syntax) else "(malformed UID)"
        raise UnsupportedSyntaxError(
            f"unsupported transfer syntax {name}; convert the object to Explicit VR Little Endian"
        )
