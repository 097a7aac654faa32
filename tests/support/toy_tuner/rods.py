from jaxprof.tuning.change import Change

NAME = "rods"


def run(search):
    search.attempt(Change("Oil the rods", settings={"rods": "oil"}))
    search.attempt(Change("Glue the rods", settings={"rods": "glue"}))
