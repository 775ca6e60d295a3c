#!lua
-- Adds jobs. With no flag above, a full server refuses the script before it starts.
--
-- In:  the jobs; see lib/insert.lua
-- Out: {1 or 0 for each job}, whether a wake-up was refused, whether the queue is new

--#include insert
--#include signals

stamp_format()
local created, news = insert(1, #ARGV)
-- A replay writes too, because WAIT covers only what came before its connection's last write.
if news then wake_one() else redis.call('HSET', K.meta, 'format', format or FORMAT) end
return {created, muted and 1 or 0, format and 0 or 1}
