format: 1
held_out_error: {all: 0.15}
