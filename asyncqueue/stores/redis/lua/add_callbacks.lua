#!lua flags=allow-oom
-- Gives jobs callbacks.
--
-- In:  id, callback, id...

for at = 1, #ARGV, 2 do Callbacks.add(ARGV[at], ARGV[at + 1]) end
Notifications.send()
