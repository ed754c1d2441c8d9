"""Darts' private names, which a new release of it may change."""

import ast
from inspect import getattr_static, signature
from pathlib import Path

import pytest
from darts.models.forecasting import torch_forecasting_model as darts_torch
from darts.models.forecasting.torch_forecasting_model import MixedCovariatesTorchModel as Base
from darts.utils.data.utils import _process_sample_weight
from synthetic import model, ts, waves

from freeformer_forecast import FreEformerModel
from freeformer_forecast.darts import private

SIGNATURES = {
    "_build_inference_dataset": "self n series past_covariates future_covariates stride bounds",
    "_clean": "self",
    "_create_model": "self train_sample",
    "_default_save_path": "",
    "_init_model": "self trainer",
    "_init_trainer": "trainer_params max_epochs",
    "_load_encoders": "self tfm_save load_encoders",
    "_load_from_checkpoint": "self file_path trusted kwargs",
    "_sanity_check_predict_likelihood_parameters": "self n output_chunk_length num_samples",
    "_setup_finetuning": "self model",
    "_setup_for_fit_from_dataset": "self series past_covariates future_covariates sample_weight "
    "stride val_series val_past_covariates val_future_covariates val_sample_weight trainer verbose "
    "epochs max_samples_per_ts dataloader_kwargs load_best",
    "_setup_for_predict_from_dataset": "self n series past_covariates future_covariates trainer "
    "batch_size verbose n_jobs roll_size num_samples dataloader_kwargs mc_dropout "
    "predict_likelihood_parameters show_warnings random_state",
    "_setup_for_train": "self train_dataset val_dataset trainer verbose epochs dataloader_kwargs "
    "load_best",
    "_update_covariates_use": "self",
    "_validate_predict_ds_output": "self train_sample inference_sample",
    "_verify_dtypes": "self ds_output",
    "_verify_inference_dataset_type": "inference_dataset",
    "_verify_static_covariates": "self static_covariates",
    "_verify_train_dataset_type": "train_dataset",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_darts_signature_is_the_one_that_we_rely_on(name):
    assert " ".join(signature(getattr(Base, name)).parameters) == SIGNATURES[name]


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (darts_torch._get_checkpoint_fname, "work_dir model_name best"),
        (darts_torch._get_checkpoint_folder, "work_dir model_name"),
        (darts_torch._get_runs_folder, "work_dir model_name"),
        (_process_sample_weight, "sample_weight target_series"),
    ],
)
def test_darts_function_is_the_one_that_we_rely_on(function, parameters):
    assert " ".join(signature(function).parameters) == parameters


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_the_model_is_one_class_that_overrides_just_the_listed_hooks():
    assert FreEformerModel.__bases__ == (Base,)
    overridden = {name for name in vars(FreEformerModel) if is_private(name) and name in dir(Base)}
    assert overridden - {"_abc_impl"} == set(private.OVERRIDDEN)
    for name in private.OVERRIDDEN:
        assert name in SIGNATURES or isinstance(getattr_static(Base, name), property)


def test_no_other_file_uses_a_private_name_of_a_darts_model_or_series():
    theirs = {*dir(Base), *vars(model()), *dir(ts(waves(3)))} - set(private.OVERRIDDEN)
    for path in set(Path(private.__file__).parent.glob("*.py")) - {Path(private.__file__)}:
        nodes = ast.walk(ast.parse(path.read_text()))
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        assert not set(filter(is_private, used & theirs)), path.name
