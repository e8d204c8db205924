# Sourced from the repository root: sets up a virtual environment and puts it on PATH.
#   TORCH_VERSION  the torch to install: a release, newest or nightly (default 2.13.0)
#   WITH_PYTEST    the pytest to install (default: any that the project allows)
#   EXTRAS         the project's extras to install
#   VENV           where the environment lives; one that exists is reused
#   PYTHON         the interpreter that makes it (default python3)
TORCH_VERSION=${TORCH_VERSION:-2.13.0}
if [ "$TORCH_VERSION" = newest ]; then
  TORCH_VERSION=$(sed -n 's/^torch==//p' requirements-newest.txt)
fi
WITH_PYTEST=${WITH_PYTEST:-}
VENV=${VENV:-$PWD/.venv-torch-$TORCH_VERSION${WITH_PYTEST:+-pytest-$WITH_PYTEST}}
[ -x "$VENV/bin/python" ] || "${PYTHON:-python3}" -m venv "$VENV"
VENV=$(cd "$VENV" && pwd)
# The tests start hundreds of interpreters, and each would compile the same modules again.
unset PYTHONDONTWRITEBYTECODE
export PATH="$VENV/bin:$PATH"

pins=("torch==$TORCH_VERSION")
# Naming a pre-release admits those of torch alone. pip must be given the index that has them.
if [ "$TORCH_VERSION" = nightly ]; then pins=("torch>=2.dev0"); fi
pins+=(${WITH_PYTEST:+"pytest==$WITH_PYTEST"})
stamp="$VENV/.installed-$(echo "$PWD ${pins[*]} $EXTRAS" | cat - pyproject.toml | cksum | tr ' ' -)"
if [ ! -e "$stamp" ]; then
  echo "Installing torch $TORCH_VERSION and the project into $VENV"
  python -m pip install --quiet --no-compile "${pins[@]}" --editable ".${EXTRAS:+[$EXTRAS]}"
  rm -f "$VENV"/.installed-*
  touch "$stamp"
fi
