"""Two real MPI ranks, against one process and against NumPy. rank_scripts.py has what the ranks do."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import parallel_runs, rank_scripts
from helpers.launching import mpiexec, needs_mpi
from numpy.testing import assert_allclose, assert_equal

from minifw import brew, data_parallel, optimizer
from minifw.modeling.model_helper import ModelHelper
from minifw.proto.caffe2_pb2 import TensorProtos
from minifw.proto.databases import write_records
from minifw.proto.tensors import to_tensor
from minifw.system.cores import available_cores

pytestmark = pytest.mark.usefixtures("ws")

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    records = (TensorProtos(protos=[to_tensor(np.array(i))]).SerializeToString() for i in range(5))
    write_records(folder / "records", zip("abcde", records, strict=True))
    result = mpiexec(rank_scripts.__file__, "everything", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder, result


@pytest.fixture(scope="module")
def ranks(job):
    return results_in(job[0])


def results_in(folder):
    return [pickle.loads((folder / f"rank_{i}").read_bytes()) for i in range(2)]


def check_weights(first, second):
    assert_equal(first, second)
    for name, expected in rank_scripts.trained().items():
        assert_allclose(first[name], expected, atol=1e-5, err_msg=name)


@needs_mpi
class TestTwoRanks:
    def test_they_end_with_the_weights_of_one_process(self, ranks):
        check_weights(*(rank["trained"] for rank in ranks))

    @pytest.mark.parametrize("name", ["momentum", "bmuf"])
    def test_two_devices_on_each_train_like_four_on_one(self, ranks, name):
        first, second = (rank["towers"][name] for rank in ranks)
        assert_equal(first, second)
        expected = parallel_runs.train(parallel_runs.minifw(), name, range(4), norm=False)
        for blob, weights in first.items():
            assert_allclose(weights, expected[blob], atol=1e-5, err_msg=blob)

    @pytest.mark.parametrize("route", ["host", "direct"])
    def test_on_the_stand_in_for_gpus(self, tmp_path, route):
        result = mpiexec(rank_scripts.__file__, "on_a_gpu", route, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        check_weights(*results_in(tmp_path))

    def test_operators(self, ranks):
        first, second = map(rank_scripts.mixed, range(2))
        for rank in ranks:
            results = rank["operators"]
            for a, b, total, copy in zip(first, second, results["sum"], results["root"], strict=True):
                assert_equal(total, np.asarray(a + b), strict=True)
                assert_equal(copy, b, strict=True)
            assert_equal(results["mean"][0], np.float16([60000, 1.5]), strict=True)
            assert_equal(results["sparse"], [np.array([1, 1]), np.ones((2, 3))])
            doubled = 2 * np.arange(18).reshape(1, 2, 3, 3)
            assert_equal(rank["layouts"], [(doubled, (0, 1, 6, 2)), (doubled, None)])
            assert rank["gradient"] == [3]

    def test_long_messages_go_in_pieces(self, ranks):
        for rank in ranks:
            operators, sparse, longest = rank["in_pieces"]
            assert_equal(operators, rank["operators"])
            assert_equal(sparse, [[0, 1, 0, 1, 2], np.reshape([*range(6), *range(9)], (5, 3))])
            assert longest == 24

    def test_buckets_leave_while_the_backward_pass_goes_on(self, ranks):
        rank_scripts.deep_step(model := rank_scripts.deep(), 0)
        expected = rank_scripts.deep_step(model, 1)
        for weights, waits in (rank["overlapping"] for rank in ranks):
            assert waits == [True]
            for name, w in weights.items():
                assert_allclose(w, expected[name], atol=1e-6, err_msg=name)

    @pytest.mark.parametrize("failure", ["one", "other", "both", "alike", "label", "memory", "waiting"])
    def test_a_run_that_fails_between_buckets_leaves_no_trace(self, ranks, failure):
        rank_scripts.deep_step(model := rank_scripts.deep(), 0)
        expected = rank_scripts.rerun(model)
        first, second = (rank["withdrawing"][failure] for rank in ranks)
        assert_equal(first, second)
        for name, w in first.items():
            assert_allclose(w, expected[name], atol=1e-6, err_msg=name)

    def test_a_step_that_only_one_rank_undid_is_noticed(self, ranks):
        for rank in ranks:
            assert "an earlier run failed on some ranks after the others had its results" in rank["failing_late"]

    def test_a_thread_may_train_after_the_main_one_has_ended(self, tmp_path):
        result = mpiexec(rank_scripts.__file__, "outliving", cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        for name, expected in rank_scripts.deep_step(rank_scripts.deep(), 0).items():
            assert_allclose(pickle.loads((tmp_path / "trained_1").read_bytes())[name], expected, atol=1e-6)

    def test_mpiexec_within_a_slurm_job_is_not_refused(self, tmp_path):
        script = "from minifw import data_parallel; print(data_parallel.size())"
        assert mpiexec("-c", script, cwd=tmp_path, **SRUN).stdout.count("2") == 2

    def test_the_plan_keeps_its_kernels_and_is_split_once(self, ranks):
        def kernels(plan):
            return sorted(
                algorithm for _, algorithm in plan if algorithm not in ("FUSED", "NUMPY", "PACK", "TRANSPOSE")
            )

        plan = ranks[0]["plan"]
        assert kernels(plan) == kernels(rank_scripts.plan()) != []
        at = plan.index((("Replicated",), "NUMPY"))
        assert [operators for operators, _ in plan[at + 1 : at + 3]] == [("Allreduce",), ("SparseAllreduce",)]
        assert any({"WeightedSum", "MomentumSGDUpdate"} <= set(operators) for operators, _ in plan[at:])

    def test_statistics_are_averaged_and_dropout_and_records_differ(self, ranks):
        a, b = (rank["resuming"][0] for rank in ranks)
        assert_equal(a["bn_rm"], b["bn_rm"])
        assert_allclose(a["bn_rm"], 0.1 * np.concatenate([a["conv"], b["conv"]]).mean(axis=(0, 2, 3)), atol=1e-6)
        assert 0.4 < np.mean(a["_dropped_mask"] == b["_dropped_mask"]) < 0.6
        assert (a["record"], b["record"]) == ([0], [1])

    def test_each_resumes_exactly_from_what_rank_0_saved(self, ranks, job):
        (_, straight_0, resumed_0), (_, straight_1, resumed_1) = (rank["resuming"] for rank in ranks)
        assert_equal((resumed_0, resumed_1), (straight_0, straight_1))
        assert (resumed_0["record"], resumed_1["record"]) == ([4], [1])
        assert_equal(resumed_0 | {"record": 0}, resumed_1 | {"record": 0})
        assert sorted(path.name for path in job[0].glob("[cs]*")) == ["checkpoint_0", "saved_by_0"]
        assert job[1].stderr.count("loss: ") == 5

    def test_data_and_cores_are_divided(self, ranks):
        assert [rank["shard"] for rank in ranks] == [[0, 2, 4], [1, 3, 5]]
        for rank in ranks:
            assert (rank["mean"], rank["threads"], rank["child"]) == (0.5, max(available_cores() // 2, 1), "1\n")

    @pytest.mark.parametrize(
        ("attempt", "message"),
        [
            ("parameter", r"rank 0 has 'conv_w' as float32 \(16, 3, 3, 3\), but rank 1 has .*\(17, 3, 3, 3\)"),
            ("rate", r"rank 0 has LearningRate.* base_lr=0.1.*, but rank 1 has .* base_lr=0.2"),
            ("net", r"net 'classifier_init.*rank 0 has .*fc_w.*, but rank 1 has .*bn_s"),
            ("batch", r"rank 0 has 'data' as float32 \(2, 3, 6, 6\), but rank 1 has .*\(3, 3, 6, 6\)"),
            ("type", "rank 0 has 'x0' as int64 .*, but rank 1 has 'x0' as float64"),
            ("operator", "rank 0 has Allreduce.*, but rank 1 has Broadcast"),
            ("rows", "rank 0 has 8 rows to shard, but rank 1 has 9"),
            ("shard", "would give every rank shard 0 of 2 of .*records. Resume with data_parallel.load"),
            ("few", "1 rows cannot be shared between 2 ranks"),
        ],
    )
    def test_differences_are_refused_on_both(self, ranks, attempt, message):
        for rank in ranks:
            assert re.search(message, rank["refusals"][attempt])

    @pytest.mark.parametrize(
        ("how", "message"),
        [
            ("raise", "(?s)rank 1 of 2 failed.*KeyError: 'the disk is on fire'"),
            ("exit", "rank 1 has exited"),
            ("return", "rank 1 has exited"),
            ("kill", "signal 9"),
        ],
    )
    def test_the_end_of_one_ends_the_job(self, tmp_path, how, message):
        result = mpiexec(rank_scripts.__file__, "failing", how, cwd=tmp_path)
        assert result.returncode != 0
        assert re.search(message, output := result.stderr + result.stdout) and "timed out" not in output

    def test_one_does_not_wait_for_ever_for_the_other_to_join(self, tmp_path):
        script = "import os; assert os.environ['PMI_RANK'] == '0', 'too early'; from minifw import data_parallel"
        result = mpiexec("-c", script, cwd=tmp_path, MINIFW_JOIN_SECONDS="1")
        assert result.returncode != 0
        assert "too early" in result.stderr and "Timeout" in result.stderr and "timed out" not in result.stdout


def regression():
    model = ModelHelper()
    model.AddGradientOperators([brew.fc(model, "x", "y", 1, 1)])
    return model


def test_one_process_changes_nothing():
    model = regression()
    before = str(model.Proto()), str(model.InitProto())
    data_parallel.parallelize(model)
    assert (str(model.Proto()), str(model.InitProto())) == before
    assert (data_parallel.shard([1, 2, 3]), data_parallel.mean(2.5)) == ([1, 2, 3], 2.5)
    for kind in ("Allreduce", "Broadcast"):
        assert_equal(rank_scripts.run(kind, *rank_scripts.mixed(0)), rank_scripts.mixed(0))


def test_mpi_is_needed_only_under_a_launcher():
    script = "import sys; sys.modules['mpi4py'] = None; from helpers import rank_scripts"
    script += "; print(rank_scripts.run('Allreduce', [1]))"
    alone, launched = (
        subprocess.run(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[1],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        for variables in ({}, {"PMI_RANK": "0", "PMI_SIZE": "2"})
    )
    assert alone.stdout == "[array([1])]\n", alone.stderr
    assert "install minifw[mpi]" in launched.stderr


@needs_mpi
@pytest.mark.parametrize(
    ("variables", "is_refused"),
    [
        (SRUN, True),
        ({"SLURM_NTASKS": "4"}, True),
        (BATCH_SCRIPT, False),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, False),
        ({name: text for name, text in SRUN.items() if name != "SLURM_NTASKS"}, False),
    ],
)
def test_tasks_of_srun_that_mpi_starts_alone_are_refused(variables, is_refused):
    command = [sys.executable, "-c", "from minifw import data_parallel; print(data_parallel.size())"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=100)
    assert (result.stdout, result.returncode != 0) == (("", True) if is_refused else ("1\n", False))
    assert ("srun started 4 tasks, but MPI starts each alone" in result.stderr) == is_refused


def test_the_wrong_moment_is_refused():
    with pytest.raises(RuntimeError, match="call AddGradientOperators first"):
        data_parallel.parallelize(ModelHelper())
    optimizer.build_sgd(model := regression(), 0.1)
    with pytest.raises(RuntimeError, match="'y_w' is already updated; call parallelize before"):
        data_parallel.parallelize(model)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        ("Allreduce", [[1]], {"average": True}, "'x0' must have floating-point elements"),
        ("Allreduce", [[True]], {}, "'x0' must have numeric elements"),
        ("Broadcast", [["a"]], {}, "'x0' must have numeric or boolean elements"),
        ("Broadcast", [[1]], {"root": 1}, "root must be a rank from 0 to 0; got 1"),
        ("SparseAllreduce", [[1, 2], [1.0]], {}, r"a row for each of \(2,\) indices"),
    ],
)
def test_bad_input(kind, inputs, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        rank_scripts.run(kind, *inputs, **arguments)
