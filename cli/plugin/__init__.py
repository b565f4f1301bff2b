"""The exec plugin that gives kubectl a ticket, and the sources that tickets come from.

kubectl starts the plugin for every command. So until a ticket has to be fetched or a carrier made,
these modules import only a few light parts of the standard library. `options` is for click
commands, and the plugin does not import it.
"""
