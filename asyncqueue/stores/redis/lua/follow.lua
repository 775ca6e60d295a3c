#!lua flags=allow-oom
-- Gives jobs followers.
--
-- In:  id, follower, id...

for at = 1, #ARGV, 2 do Followers.add(ARGV[at], ARGV[at + 1]) end
Signals.send()
