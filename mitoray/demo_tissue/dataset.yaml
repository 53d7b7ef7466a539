# The seven largest pieces of case 094 of MIDOG++, a breast cancer, converted to JPEG. Scanned and
# labelled by Aubreville et al., "A comprehensive multi-domain dataset for mitotic figure detection",
# Scientific Data 10, 484 (2023). CC0.
mpp: 0.23
