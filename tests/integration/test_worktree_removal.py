"""A worktree is removed only if real git has a copy of all its data."""

import os
import shutil
import subprocess

import pytest

from teamlog.infra.git import worktrees

WORKTREE = ".team/worktrees/current/a"
COMMIT = "echo unique > code.py; git commit -qam unique"
SUBMODULES = """
for name in inner library; do
    git init -q ../$name; echo 1 > ../$name/code.py
    git -C ../$name add .; git -C ../$name commit -qm first
done
git -C ../library -c protocol.file.allow=always submodule -q add ../inner inner
git -C ../library commit -qm inner
git -c protocol.file.allow=always submodule -q add ../library library
git -c protocol.file.allow=always submodule -q update --init --recursive
echo unpushed > library/code.py; git -C library commit -qam unpushed
git commit -qam library
"""


class Repository:
    def __init__(self, root):
        self.checkout = root / "project"
        self.worktree = self.checkout / WORKTREE
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(root)}
        (root / ".gitconfig").write_text("[user]\nname = t\nemail = t@example.com\n")
        self.checkout.mkdir()
        self.run_in_checkout(
            "git init -q -b main; echo 1 > code.py; ln -s code.py link; git add .; git commit -qm 1"
        )

    def run_in_checkout(self, script):
        argv = ["sh", "-ec", script]
        return subprocess.check_output(argv, cwd=self.checkout, env=self.environment, text=True)

    def run_in_worktree(self, script):
        return self.run_in_checkout(f"top=$PWD; cd {WORKTREE}; {script}")

    def ensure_worktree(self):
        worktrees.ensure_worktree(
            self.checkout, WORKTREE, copy_patterns=[], environment=self.environment
        )

    def release_worktree(self):
        return worktrees.release_worktree(self.checkout, WORKTREE, environment=self.environment)

    def assert_removable(self):
        assert self.release_worktree() is None
        assert not self.worktree.exists()
        assert not self.run_in_checkout("git branch --list 'teamlog/*'")

    def assert_kept(self, expected_reason):
        assert expected_reason in (self.release_worktree() or "removed")
        assert self.worktree.exists()
        assert self.run_in_checkout("git branch --list 'teamlog/*'")


@pytest.fixture
def repository(root):
    return Repository(root)


@pytest.mark.parametrize(
    ("script", "expected_reason"),
    [
        ("git update-index --assume-unchanged code.py; echo 2 > code.py", "'code.py'"),
        ("git update-index --skip-worktree code.py; echo 2 > code.py", "'code.py'"),
        ("git update-index --assume-unchanged link; ln -sf other link", "'link'"),
        ("echo 2 > code.py; git add code.py; echo 1 > code.py", "uncommitted"),
        ("echo 2 > notes; ln -s $PWD/notes $top/notes", "'notes'"),
        ("git init -q nested", "nested/.git"),
        (f"git checkout -q --detach; {COMMIT}; git checkout -q -", "reflog"),
        (f"{COMMIT}; git reset -q --hard HEAD~", "reflog"),
        (f"{COMMIT}; git reset -q --hard HEAD~; git reflog expire --expire=all --all", "reflog"),
        (f"{COMMIT}; git -C $top checkout -q --detach teamlog/current/a", "not merged"),
        ("git update-ref refs/worktree/saved $(git commit-tree -m x HEAD^{tree})", "refs"),
        ("echo 2 > $(git rev-parse --git-dir)/notes", "'notes'"),
        ("git config extensions.worktreeConfig true; git config --worktree a.b c", "config"),
        ("git bisect start", "BISECT"),
        ("git worktree lock .", "locked"),
        (f"git checkout -q --detach; {COMMIT}; rm -r $PWD", "not merged"),
    ],
)
def test_a_worktree_with_unique_data_is_kept(repository, script, expected_reason):
    repository.ensure_worktree()
    repository.run_in_worktree(script)
    repository.assert_kept(expected_reason)


@pytest.mark.parametrize(
    "script",
    [
        "git update-index --assume-unchanged code.py",
        f"{COMMIT}; git -C $top merge -q teamlog/current/a",
        "git -C $top commit -q --allow-empty -m 2; git rebase -q main",
        "echo 2 > code.py; git stash -q",
        "echo 2 | tee copy > $top/copy",
        "rm -r $PWD",
        "git worktree remove .",
    ],
)
def test_a_worktree_without_unique_data_is_removed(repository, script):
    repository.ensure_worktree()
    repository.run_in_worktree(script)
    repository.assert_removable()


@pytest.mark.parametrize(
    "script",
    [
        f"git checkout -q --detach; {COMMIT}",
        "echo '*.py eol=crlf' > .gitattributes; git add .; git commit -qm 2",
        "mkdir a; echo 1 > a/b; git add .; git commit -qm 2; git sparse-checkout set other",
        "git config core.logAllRefUpdates false",
    ],
)
def test_an_unused_worktree_is_removed_under_any_configuration(repository, script):
    repository.run_in_checkout(script)
    repository.ensure_worktree()
    repository.assert_removable()


def test_content_that_a_clean_filter_strips_is_unique(repository):
    repository.run_in_checkout(
        "git config filter.strip.clean 'head -n 1'; echo '*.py filter=strip' > .git/info/attributes"
    )
    repository.ensure_worktree()
    assert not repository.run_in_worktree("echo output >> code.py; git add .; git status -s")
    repository.assert_kept("'code.py'")


def test_a_deleted_directory_is_restored_with_its_index_and_detached_head(repository):
    repository.ensure_worktree()
    repository.run_in_worktree(f"git checkout -q --detach; {COMMIT}; echo 2 > new; git add new")
    shutil.rmtree(repository.worktree)
    repository.ensure_worktree()
    assert repository.run_in_worktree("cat code.py new; git status -s") == "unique\n2\nA  new\n"


def test_submodules_are_initialized_recursively_and_removed_if_unused(repository, root):
    repository.run_in_checkout(SUBMODULES)
    for _ in range(2):
        repository.ensure_worktree()
    script = "cat library/code.py library/inner/code.py; git status -s"
    assert repository.run_in_worktree(script) == "unpushed\n1\n"
    assert repository.run_in_worktree("git -C library remote get-url origin") == f"{root}/library\n"
    repository.assert_removable()


@pytest.mark.parametrize(
    ("script", "expected_reason"),
    [
        (f"cd library/inner; {COMMIT}; git checkout -q HEAD~", "'inner' may have commits"),
        ("cd library; git update-index --skip-worktree code.py; echo 2 > code.py", "'code.py'"),
        ("cd library; echo 2 > code.py; git stash -q", "'library' may have commits"),
        (f"(cd library; {COMMIT}); rm -r library; mkdir library", "modules/library"),
    ],
)
def test_unique_data_in_a_submodule_is_kept(repository, script, expected_reason):
    repository.run_in_checkout(SUBMODULES)
    repository.ensure_worktree()
    repository.run_in_worktree(script)
    repository.assert_kept(expected_reason)


def test_a_file_in_an_uninitialized_submodule_is_unique(repository):
    repository.run_in_checkout(f"{SUBMODULES} git submodule -q deinit --force library")
    repository.ensure_worktree()
    assert not repository.run_in_worktree("ls library; echo 2 > library/notes; git status -s")
    repository.assert_kept("'library/notes'")
