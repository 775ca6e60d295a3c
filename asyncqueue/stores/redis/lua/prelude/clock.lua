-- Every script starts here. `now` is the server's time in milliseconds, and `NOW` is its text.

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local NOW = string.format('%d', now)
