"""The colours that cards and summary images share. No outcome or closeness is ever green."""

BACKGROUND_COLOUR, COLUMN_COLOUR, GRID_COLOUR = (10, 11, 14), (26, 29, 35), (58, 63, 72)
BLACK, WHITE, GREY = (0, 0, 0), (240, 240, 240), (165, 172, 182)
BLUE = (140, 190, 245)  # this patient
AMBER = (255, 184, 48)  # other patients, and cautions
MARK_COLOUR = (60, 230, 130)  # an outline: green stands out on grey and on PET's reds alike
READER_COLOUR = (255, 232, 70)  # a mark as it was drawn
