#!/bin/bash
# Unpacks the Debian package, without installing it, and uses what is inside.
source tools/build/testing.sh

package=$(tools/build/package "$TEST_TMPDIR")
cd "$TEST_TMPDIR"
dpkg-deb --raw-extract "$package" root
(cd root && md5sum --check --quiet DEBIAN/md5sums)
[[ $(dpkg-deb --contents "$package" | awk '$2 != "root/root" || $1 ~ /^[^l].......w/') == '' ]]
sh -n root/DEBIAN/postinst
python3 -m compileall -q root/usr/lib/python
DPKG_ROOT=$PWD/root root/DEBIAN/prerm remove
[[ $(find root -name __pycache__) == '' ]]

# Each library that a file needs comes from a package that this one depends on.
depends=" $(dpkg-deb --field "$package" Depends | tr -d ,) "
needed=$(objdump -p root/usr/{bin/*,lib/libneap.so.1,lib/{neap,nbdkit}/*} |
  awk '$1 == "NEEDED" { print $2 }' | sort -u)
[[ $needed == *libprotobuf* && $depends != *' neap '* && $depends != *-dev* ]]
[[ $depends != *nbd* && $depends != *fabric* ]]
[[ $(dpkg-deb --field "$package" Suggests) == *libfabric1*nbdkit* ]]
# These are loaded only for verbs.
[[ $(dpkg-deb --field "$package" Recommends) == *libibverbs1*librdmacm1* ]]
for library in $needed; do
  [[ $library != libneap.so.1 ]] || continue
  dpkg-query --search "*/$library" | cut -d : -f 1 | grep -xFf <(tr ' ' '\n' <<<"$depends")
done

build_against "$PWD/root/usr"
use_from_python "$PWD/root/usr/lib/python" "$PWD/root/usr"
use_block_device "$PWD/root/usr"
use_provider "$PWD/root/usr"

# The unit, as shipped, in a root that has what the package's dependencies would put there.
install -D /bin/kill root/usr/bin/kill
printf '[Unit]\nDefaultDependencies=no\n' >root/usr/lib/systemd/system/sysinit.target
verify() { systemd-analyze verify --root="$PWD/root" neap-store.service 2>&1; }
# It only warns of a setting that it cannot read.
findings=$(verify) || findings+=' (failed)'
diff /dev/null <(printf %s "$findings")
rm root/usr/bin/neap-store
[[ $(verify || true) == *'neap-store is not executable'* ]]

user=$(sed -n 's/^User=//p' root/usr/lib/systemd/system/neap-store.service)
mkdir root/etc
[[ $(systemd-sysusers --dry-run --root="$PWD/root" 2>&1) == *"Creating user '$user'"* ]]
