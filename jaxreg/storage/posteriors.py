"""Saving and loading a `Posterior`. Its priors are saved only as text."""

import numpy as np

from jaxreg.bayes.prior_tables import PriorTables
from jaxreg.bayes.record import ChainResults, PosteriorRecord, SavedPosteriorParts
from jaxreg.bayes.result import Posterior
from jaxreg.bayes.segments import STATISTICS
from jaxreg.bayes.simulation import Simulation
from jaxreg.draws.diagnostics import DIAGNOSTICS
from jaxreg.engine.random import resolve_seed
from jaxreg.estimates.estimate import Estimate
from jaxreg.fitting.result import Fit
from jaxreg.notes import Note, format_notes
from jaxreg.storage.coordinates import CoordinateMap
from jaxreg.storage.group_models import pack_group_model, read_group_term_names, restore_priors
from jaxreg.storage.values import Record


def pack_posterior(post: Posterior) -> Record:
    """Describe a posterior. The arrays that it makes public keep their public shapes."""
    record = post.record
    chains = record.chains
    to_public = post.fit.record.to_public
    p = len(post.fit.names)
    contents: Record = {"names": list(post.names), "seed": post.seed, "draws": post.draws}
    contents["source"] = None if record.derived is None else to_public(chains.draws[:, :p].mT)
    contents["quantity_notes"] = format_notes(record.quantity_notes)
    if isinstance(record.source, SavedPosteriorParts):
        return dict(record.source.contents) | contents
    priors = record.source.priors
    coordinate_map = CoordinateMap(priors.base, priors.matrix)
    return contents | {
        "scales": {
            name: to_public(chains.draws[:, index])
            for index, name in enumerate(chains.names[p:], p)
        },
        "group_effects": post.group_effects if record.group_term_names else None,
        "group_model": pack_group_model(priors, record.source.points),
        "prior_tables": record.prior_tables and record.prior_tables._asdict(),
        "status": np.asarray(post.status),
        "attempts": np.asarray(to_public(chains.attempts)),
        "is_hmc": np.asarray(to_public(chains.is_hmc)),
        "statistics": {
            name: to_public(chains.statistics[..., index]) for index, name in enumerate(STATISTICS)
        },
        "diagnostics": {
            name: to_public(chains.diagnostics[..., index])
            for index, name in enumerate(DIAGNOSTICS)
        },
        "priors": post.priors,
        "swayed": to_public(record.is_prior_influential),
        "mode": to_public(record.parameter_mode[:, 0]),
        "mode_error": to_public(record.parameter_mode[:, 1]),
        "coordinates": coordinate_map.select_for_saving(record.source.points.mT)
        if priors.model.is_linear
        else None,
    }


def unpack_posterior(contents: Record, fit: Fit) -> Posterior:
    """Return the posterior, which can predict if the fit was supplied."""
    to_stack = fit.record.to_stack

    def stack_columns(key: str, names: tuple[str, ...]) -> np.ndarray:
        return to_stack(np.stack([contents[key][name] for name in names], axis=-1))

    draws = np.ascontiguousarray(to_stack(contents["draws"]).mT)
    is_derived = contents["source"] is not None
    params = to_stack(contents["source"]).mT if is_derived else draws
    scales = [to_stack(values)[:, None] for values in contents["scales"].values()]
    chains = ChainResults(
        names=(*fit.names, *contents["scales"]),
        draws=np.ascontiguousarray(np.concatenate([params, *scales], axis=1)),
        statistics=stack_columns("statistics", STATISTICS),
        diagnostics=stack_columns("diagnostics", DIAGNOSTICS),
        attempts=to_stack(contents["attempts"]),
        is_hmc=to_stack(contents.get("is_hmc", np.zeros_like(contents["status"], bool))),
        status=to_stack(contents["status"]),
    )
    mode = to_stack(contents["mode"])
    mode_error = to_stack(contents["mode_error"]) if "mode_error" in contents else 0 * mode
    term_names = read_group_term_names(contents)
    effects = to_stack(contents["group_effects"])
    tables = contents.get("prior_tables")
    saved = SavedPosteriorParts(
        prior_texts=contents["priors"],
        is_prior_influential=to_stack(contents["swayed"]),
        parameter_mode=np.stack([mode, np.abs(mode_error)], axis=1),
        group_term_names=term_names,
        group_effects=None if effects is None else effects.reshape(*effects.shape[:3], -1),
        prior_tables=None if tables is None else PriorTables(**tables),
        contents=contents,
    )
    simulation = None
    if isinstance(fit.record, Estimate):
        priors, points = restore_priors(contents, fit, chains.draws)
        if priors.model.is_linear:
            points = CoordinateMap(priors.base, priors.matrix).recover_coordinates(
                points, contents["coordinates"]
            )
        key = resolve_seed(contents["seed"], len(chains.status))[1].ravel()
        simulation = Simulation(
            priors.model, points.mT, key, known_group_effects=saved.group_effects
        )
    record = PosteriorRecord(
        fit=fit,
        names=tuple(contents["names"]),
        nuisance_names=() if is_derived else tuple(contents["scales"]),
        chains=chains,
        source=saved,
        context=simulation,
        derived=draws if is_derived else None,
        quantity_notes=tuple(map(Note.from_text, contents.get("quantity_notes", ()))),
    )
    return Posterior(record, contents["seed"])
