"""From marks to lesions: `reader` reads one object without images, `placement` finds the boxes."""
