"""How often a photo model is unsure of unrelated photos, and of its own test photos."""

import inkfit


def measure_unrelated_photos(bench):
    """Train on flowers, and predict its test photos, ants, pages and forms."""
    flowers = bench.find_dataset("flowers")
    own_photos = list(inkfit.load_data(flowers).test.images)
    unrelated_photos = {
        "ants": sorted((bench.extract_dataset("ants-bees") / "test" / "ants").iterdir()),
        "pages": _list_images(bench.extract_dataset("pages")),
        "forms": _list_images(bench.extract_dataset("forms")),
    }
    for recipe, options in (("auto", ()), ("quick", ("--recipe", "quick"))):
        runs = [bench.run_training(flowers, *options, "--seed", seed) for seed in bench.get_seeds()]
        models = [inkfit.load(run["model"]) for run in runs]
        for name, photos in unrelated_photos.items():
            fractions = [_compute_unsure_fraction(model, photos) for model in models]
            bench.print_accuracy(f"flowers, {recipe}: {name} unsure", fractions, 95)
        fractions = [1 - _compute_unsure_fraction(model, own_photos) for model in models]
        bench.print_accuracy(f"flowers, {recipe}: own test photos not unsure", fractions, 85)


def _list_images(directory):
    return sorted(path for path in directory.iterdir() if path.suffix in (".jpg", ".jpeg", ".png"))


def _compute_unsure_fraction(model, photos):
    return sum(prediction.unsure for prediction in model.predict(photos)) / len(photos)
