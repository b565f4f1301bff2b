# Without a running systemd this is an image being built, and no daemon runs.
if [ -d /run/systemd/system ]; then
    @@prefix/bin/kubegate restart
fi
